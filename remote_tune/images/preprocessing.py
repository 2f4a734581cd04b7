"""What the user asked to be done to a picture, and the input that it must then fill."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from remote_tune.errors import UsageError, option, shape_range
from remote_tune.images.frames import Frame

FITS, ORDERS = ("stretch", "letterbox", "crop"), ("rgb", "bgr")
BORDER = 114  # the grey around a letterbox, with which YOLO's models are trained
CHANNELS = (1, 3)

Pair = tuple[int, int]  # across, then down


@dataclass(frozen=True)
class Preprocessing:
    fit: str = "stretch"
    mean: tuple[float, ...] | None = None  # in the order of the model's channels
    std: tuple[float, ...] | None = None
    order: str = "rgb"

    @classmethod
    def of(cls, fit: str | None, mean: Any, std: Any, order: str | None) -> "Preprocessing":
        """The options are `load_model`'s, and a wrong one raises UsageError."""
        deviations = _numbers("std", std)
        if deviations and 0 in deviations:
            raise UsageError(f"{option('std')} divides each pixel, and cannot be 0")
        fit, order = _choice("fit", fit, FITS), _choice("order", order, ORDERS)
        return cls(fit, _numbers("mean", mean), deviations, order)

    @property
    def notes(self) -> list[str]:
        if self.std and max(map(abs, self.std)) < 1:
            names = f"{option('mean')} and {option('std')}"
            return [f"{names} are for pixels of 0 to 255: if yours are for 0 to 1, multiply by 255"]
        return []


def _choice(keyword: str, given: str | None, choices: Sequence[str]) -> str:
    if (chosen := str(given or choices[0]).strip().lower()) not in choices:
        raise UsageError(f"{option(keyword)} must be one of {', '.join(choices)}, not {given!r}")
    return chosen


def _numbers(keyword: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    try:
        numbers = tuple(np.asarray(given, float).reshape(-1).tolist())
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) not in CHANNELS or not all(map(math.isfinite, numbers)):
        raise UsageError(f"{option(keyword)} must be one number, or three")
    return numbers


def channel_axis(name: str, shape: Sequence[Any], prefers_first: bool) -> int:
    """Find where an input has its channels, or raise UsageError. A size may be a range's pair."""
    rank = len(shape)
    is_single = rank == 3 or (rank == 4 and np.min(shape[0]) <= 1)
    axes = [rank - 3, rank - 1][:: 1 if prefers_first else -1]
    for channels in CHANNELS[::-1] if is_single else ():
        for axis in (axis for axis in axes if shape[axis] == channels):
            return axis
    raise UsageError(
        f"the input {name!r} is {shape_range(shape) or 'a scalar'}, and cannot take a picture: "
        "that needs a batch of 1, and 1 or 3 channels before or after its height and width"
    )


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in an input: a point of it is at `point * scale + offset`."""

    source: Pair
    resized: Pair
    offset: Pair

    @property
    def scale(self) -> tuple[float, float]:
        return self.resized[0] / self.source[0], self.resized[1] / self.source[1]

    def __str__(self) -> str:
        (across, down), (left, top) = self.scale, self.offset
        return f"scale {across:.6g}, {down:.6g}; offset {left}, {top}"


@dataclass(frozen=True)
class ImageInput:
    """A model's input that holds one picture. It may be fed with a camera's frames."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    channel_axis: int
    preprocessing: Preprocessing
    quantization: tuple[float, int] | None = None  # its scale and zero point
    frame: Frame | None = None

    def __post_init__(self) -> None:
        terms, where = self.preprocessing, f"the input {self.name!r}"
        if not self.is_float and self.dtype not in ("uint8", "int8") and not self.quantization:
            raise UsageError(f"{where} is {self.dtype}, and cannot take a picture")
        for keyword, numbers in (("mean", terms.mean), ("std", terms.std)):
            if numbers and len(set(numbers)) > self.channels:
                raise UsageError(f"{where} has one channel: give {option(keyword)} one number")
            if numbers and not self.is_float and not self.quantization:
                raise UsageError(f"{where} takes pixels as they are: leave out {option(keyword)}")

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def channels(self) -> int:
        return self.shape[self.channel_axis]

    @property
    def is_planar(self) -> bool:
        return self.channel_axis != len(self.shape) - 1

    @property
    def size(self) -> Pair:
        height, width = self.shape[-2:] if self.is_planar else self.shape[-3:-1]
        return width, height

    @property
    def normalization(self) -> tuple[list[float], list[float]]:
        """Each channel's factor and addend, from a pixel to the number that the input holds."""
        terms = self.preprocessing
        if self.dtype in ("uint8", "int8") and not (terms.mean or terms.std):
            return [1.0] * self.channels, [float(np.iinfo(self.dtype).min)] * self.channels
        mean, std = (np.resize(x, self.channels) for x in (terms.mean or 0.0, terms.std or 255.0))
        step, zero = self.quantization or (1.0, 0)
        return (1 / std / step).tolist(), (zero - mean / std / step).tolist()

    def placement(self, source: Pair) -> Placement:
        if self.preprocessing.fit == "stretch":
            return Placement(source, self.size, (0, 0))
        (width, height), pick = self.size, min if self.preprocessing.fit == "letterbox" else max
        ratio = pick(width / source[0], height / source[1])
        across, down = (max(round(side * ratio), 1) for side in source)
        offset = int((width - across) / 2), int((height - down) / 2)
        return Placement(source, (across, down), offset)

    @property
    def frame_placement(self) -> Placement:
        assert self.frame
        return self.placement((self.frame.width, self.frame.height))
