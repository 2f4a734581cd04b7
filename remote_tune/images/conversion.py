"""Pictures to inputs on the host, with NumPy. A compiled conversion is checked against this."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from remote_tune.images.frames import Frame
from remote_tune.images.preprocessing import BORDER, ImageInput, Pair, Placement

Array = NDArray[Any]

LUMA = np.array([0.299, 0.587, 0.114])
# BT.601 in the limited range, with OpenCV's coefficients: rows of red, green and blue.
FROM_YUV = np.array([[1.164, 0, 1.596], [1.164, -0.391, -0.813], [1.164, 2.018, 0]])
YUV_ZERO = np.array([16, 128, 128])


def from_pixels(pixels: Array, target: ImageInput) -> Array:
    """Fit rows of RGB pixels to an input."""
    values = _placed(pixels, target.placement(pixels.shape[1::-1]), target.size)
    if target.channels == 1:
        values = values @ LUMA[:, None]
    elif target.preprocessing.order == "bgr":
        values = values[..., ::-1]
    factors, addends = target.normalization
    values = values * factors + addends
    if not target.is_float:
        values = np.clip(np.rint(values), np.iinfo(target.dtype).min, np.iinfo(target.dtype).max)
    values = values.transpose(2, 0, 1) if target.is_planar else values
    return np.ascontiguousarray(values, target.dtype).reshape(target.shape)


def from_frame(data: Array, target: ImageInput) -> Array:
    assert target.frame
    return from_pixels(_decoded(data, target.frame), target)


def to_frame(pixels: Array, frame: Frame) -> Array:
    """Stretch rows of RGB pixels to a frame, as a camera might have given them."""
    size = frame.width, frame.height
    values = _placed(pixels, Placement(pixels.shape[1::-1], size, (0, 0)), size)
    if frame.format == "gray":
        values = values @ LUMA
    elif frame.format in ("rgb", "bgr"):
        values = values if frame.format == "rgb" else values[..., ::-1]
    else:
        yuv = values @ np.linalg.inv(FROM_YUV).T + YUV_ZERO
        luma, chroma = yuv[..., 0], (yuv[:, ::2, 1:] + yuv[:, 1::2, 1:]) / 2
        rows = (chroma[..., ::-1] if frame.format == "nv21" else chroma).reshape(luma.shape)
        is_packed = frame.format == "yuyv"
        values = (
            np.dstack([luma, rows])
            if is_packed
            else np.vstack([luma, (rows[::2] + rows[1::2]) / 2])
        )
    return np.ascontiguousarray(np.clip(np.rint(values), 0, 255), np.uint8)


def _decoded(data: Array, frame: Frame) -> Array:
    if frame.format == "gray":
        return np.repeat(data[..., None], 3, -1)
    if frame.format in ("rgb", "bgr"):
        return data if frame.format == "rgb" else data[..., ::-1]
    if frame.format == "yuyv":
        luma, rows = data[..., 0], data[..., 1]
    else:
        luma, rows = data[: frame.height], np.repeat(data[frame.height :], 2, 0)
    chroma = np.repeat(rows.reshape(frame.height, -1, 2), 2, 1)
    yuv = np.dstack([np.maximum(luma, 16), chroma[..., ::-1] if frame.format == "nv21" else chroma])
    return np.clip((yuv - YUV_ZERO.astype(np.float32)) @ FROM_YUV.T.astype(np.float32), 0, 255)


def _placed(pixels: Array, placement: Placement, size: Pair) -> Array:
    """Resize bilinearly, between pixels' centres and with no antialiasing, and add the border."""
    is_inside = []
    for axis, n in ((0, 1), (1, 0)):
        steps, last = np.arange(size[n]) - placement.offset[n], placement.source[n] - 1
        places = np.clip((steps + 0.5) / placement.scale[n] - 0.5, 0, last)
        lower, shares = places.astype(int), (places % 1).reshape(-1, *[1] * (2 - axis))
        before, after = (pixels.take(x, axis) for x in (lower, np.minimum(lower + 1, last)))
        pixels = before * (1 - shares) + after * shares
        is_inside.append((steps >= 0) & (steps < placement.resized[n]))
    return np.where(np.outer(*is_inside)[..., None], pixels, BORDER)
