"""Pictures for tests, and what OpenCV makes of them."""

import cv2
import numpy as np
from PIL import Image

TO_RGB = {
    "nv12": cv2.COLOR_YUV2RGB_NV12,
    "nv21": cv2.COLOR_YUV2RGB_NV21,
    "yuyv": cv2.COLOR_YUV2RGB_YUYV,
    "bgr": cv2.COLOR_BGR2RGB,
    "gray": cv2.COLOR_GRAY2RGB,
    "rgb": cv2.COLOR_RGBA2RGB,
}


def picture(width, height, seed=0):
    """Smooth patches of colour, with some grain."""
    rng = np.random.default_rng(seed)
    patches = cv2.resize(rng.uniform(0, 255, (4, 5, 3)), (width, height))
    return np.clip(patches + rng.normal(0, 8, patches.shape), 0, 255).astype(np.uint8)


def save_photos(folder, count, seed=0):
    folder.mkdir(exist_ok=True)
    for n in range(count):
        Image.fromarray(picture(40 + n % 7, 36, seed + n)).save(folder / f"{n:03}.png")
    return folder


def fitted(rgb, width, height, fit="stretch"):
    """Rows of RGB pixels as OpenCV's users fit them, and the scale and the offset of that."""
    sides = np.array(rgb.shape[1::-1])
    ratios = (width, height) / sides
    ratios = {"stretch": ratios, "letterbox": ratios.min(), "crop": ratios.max()}[fit]
    across, down = resized = np.maximum(np.rint(sides * ratios), 1).astype(int)
    left, top = offset = np.fix(((width, height) - resized) / 2).astype(int)
    shown = cv2.resize(rgb, (across, down))[max(-top, 0) :, max(-left, 0) :][:height, :width]
    canvas = np.full((height, width, 3), 114, np.uint8)
    canvas[max(top, 0) :, max(left, 0) :][:down, :across] = shown
    return canvas, tuple(resized / sides), tuple(offset)
