"""A camera's frames: their formats, and where each pixel's bytes lie."""

import re
from dataclasses import dataclass

from remote_tune.errors import UsageError, option

MIN_SIDE, MAX_SIDE = 4, 16_384


@dataclass(frozen=True)
class Component:
    """One of a pixel's values. It is at `first + x // shared * step` in its row."""

    first: int
    step: int
    shared: int = 1  # by so many pixels of a row
    is_below: bool = False  # in a second plane, each row of which serves two rows of pixels


@dataclass(frozen=True)
class Format:
    pixel_bytes: int  # in the first plane
    components: tuple[Component, ...]  # Y, U and V; red, green and blue; or grey
    is_yuv: bool = False


FORMATS = {
    "rgb": Format(3, (Component(0, 3), Component(1, 3), Component(2, 3))),
    "bgr": Format(3, (Component(2, 3), Component(1, 3), Component(0, 3))),
    "gray": Format(1, (Component(0, 1),)),
    "nv12": Format(1, (Component(0, 1), Component(0, 2, 2, True), Component(1, 2, 2, True)), True),
    "nv21": Format(1, (Component(0, 1), Component(1, 2, 2, True), Component(0, 2, 2, True)), True),
    "yuyv": Format(2, (Component(0, 2), Component(1, 4, 2), Component(3, 4, 2)), True),
}


@dataclass(frozen=True)
class Frame:
    format: str
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Frame":
        """Read text such as nv12:1920x1080, or raise UsageError."""
        compact = "".join(str(text).lower().split()).replace("grey", "gray")
        match = re.fullmatch(r"(\w+):([0-9]{1,9})[x\N{MULTIPLICATION SIGN}*]([0-9]{1,9})", compact)
        if not match or match[1] not in FORMATS:
            raise UsageError(
                f"{option('image')} has {text!r}, and needs a format and a size, as in "
                f"nv12:1920x1080. The formats are {', '.join(FORMATS)}"
            )
        frame = cls(match[1], int(match[2]), int(match[3]))
        if not all(MIN_SIDE <= side <= MAX_SIDE for side in (frame.width, frame.height)):
            raise UsageError(f"the sides of {frame} must be from {MIN_SIDE} to {MAX_SIDE:,}")
        if (frame.layout.is_yuv and frame.width % 2) or (frame.has_two_planes and frame.height % 2):
            sides = "width and height" if frame.has_two_planes else "width"
            raise UsageError(f"{frame} cannot be: {frame.format} needs an even {sides}")
        return frame

    def __str__(self) -> str:
        return f"{self.format}:{self.width}x{self.height}"

    @property
    def layout(self) -> Format:
        return FORMATS[self.format]

    @property
    def has_two_planes(self) -> bool:
        return any(x.is_below for x in self.layout.components)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its bytes, as OpenCV holds them."""
        rows = self.height * 3 // 2 if self.has_two_planes else self.height
        each = self.layout.pixel_bytes
        return (rows, self.width) if each == 1 else (rows, self.width, each)
