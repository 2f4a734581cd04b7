"""Colour conversion, resizing and scaling of a camera's frame, in one kernel.

Each pixel that a result mixes is converted and clamped first, as OpenCV's calls do it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor, floor_power_of_two, pieces
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import clamp, index_in
from remote_tune.expressions.functions import maximum
from remote_tune.expressions.nodes import Expr, Node
from remote_tune.graph.procedures import FrameConversion
from remote_tune.images.preprocessing import ImageInput
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.procedures.pixels import PIXELS, Windows, Words

OPERATIONS = 100  # for a pixel, roughly
MAX_GATHERED = 8  # lanes


@dataclass(frozen=True)
class _Taps:
    """Along one axis: the one or two pixels that each result mixes, and the second's share."""

    places: list[Array]
    shares: Array

    @classmethod
    def of(cls, target: ImageInput, axis: int) -> "_Taps":
        placement = target.frame_placement
        old, new = placement.source[axis], placement.resized[axis]
        steps = np.arange(min(new, target.size[axis])) + max(-placement.offset[axis], 0)
        centres = np.clip((2 * steps + 1) * old - new, 0, 2 * new * (old - 1))
        first, rest = np.divmod(centres, 2 * new)
        places = [first, np.minimum(first + 1, old - 1)] if rest.any() else [first]
        return cls(places, (rest / (2 * new)).astype(np.float32))


def emit(
    builder: ProgramBuilder, limits: Limits, terms: FrameConversion, data: Tensor, output: Tensor
) -> None:
    code = _Conversion(builder, limits, terms.target, data, output)
    width, height = code.width, code.height
    most = limits.lanes if code.has_windows else min(limits.lanes, MAX_GATHERED)
    lanes = min(most, floor_power_of_two(width))
    with builder.kernel("frame", "float32", OPERATIONS * width * height) as k:
        for column, row in k.grid(ceil_div(width, lanes), height):
            for is_whole in k.cases((column + 1) * lanes <= width):
                for start, count in [(0, lanes)] if is_whole else pieces(width % lanes, lanes):
                    first = column * lanes if is_whole else width - width % lanes + start
                    code.write(k, row, first, count)


class _Conversion:
    def __init__(
        self,
        builder: ProgramBuilder,
        limits: Limits,
        target: ImageInput,
        data: Tensor,
        output: Tensor,
    ) -> None:
        assert target.frame
        self._target, self._frame, self._output = target, target.frame, output
        self._row_bytes = target.frame.width * target.frame.layout.pixel_bytes
        across, down = _Taps.of(target, 0), _Taps.of(target, 1)
        self.width, self.height = len(across.shares), len(down.shares)
        self._shares = [builder.constant("shares", x.shares) for x in (across, down)]
        self._rows = [builder.constant("rows", x.astype(np.int32)) for x in down.places]
        components = target.frame.layout.components
        self._planes: list[tuple[bool, list[tuple[int, int]], Words, Windows | None]] = []
        for is_below in sorted({c.is_below for c in components}):
            places = {
                (tap, n): c.first + x // c.shared * c.step
                for tap, x in enumerate(across.places)
                for n, c in enumerate(components)
                if c.is_below == is_below
            }
            terms = builder, data, self._row_bytes, list(places.values())
            self._planes.append((is_below, [*places], Words(*terms), Windows.of(limits, *terms)))
        self.has_windows = all(x[-1] for x in self._planes)

    def write(self, k: KernelWriter, row: Expr, first: Expr, lanes: int) -> None:
        """Write some neighbouring pixels of a row."""
        rows = (index_in(k.load(x, row, 1, "int32"), self._frame.height) for x in self._rows)
        lines = [self._line(k, y, first, lanes) for y in rows]
        values = _mixed(k, lines, self._shares[1], row, 1)
        if self._target.channels < len(values):
            values = [0.299 * values[0] + 0.587 * values[1] + 0.114 * values[2]]
        values = values[::-1] if self._target.preprocessing.order == "bgr" else values
        values = [
            k.let(values[n % len(values)] * factor + addend)
            for n, (factor, addend) in enumerate(zip(*self._target.normalization, strict=True))
        ]
        pixel, count = row * self.width + first, len(values)
        for n, value in enumerate(values):
            if self._target.is_planar:
                k.store(self._output, n * self.width * self.height + pixel, value)
            else:
                picks = [x % count * lanes + x // count for x in range(n * lanes, (n + 1) * lanes)]
                k.store(self._output, pixel * count + n * lanes, k.shuffle(values, picks))

    def _line(self, k: KernelWriter, y: Expr, first: Expr, lanes: int) -> list[Node]:
        """The colours that one row of the frame gives."""
        values: dict[tuple[int, int], Node] = {}
        for is_below, keys, words, windows in self._planes:
            base = (self._frame.height + y // 2 if is_below else y) * self._row_bytes
            reader = windows if windows and lanes % PIXELS == 0 else words
            found = (k.let(x.astype("float32")) for x in reader.read(k, base, first, lanes))
            values |= zip(keys, found, strict=True)
        taps = [
            [values[key] for key in sorted(values) if key[0] == tap]
            for tap in sorted({tap for tap, _ in values})
        ]
        taps = [_colours(k, *x) for x in taps] if self._frame.layout.is_yuv else taps
        return _mixed(k, taps, self._shares[0], first, lanes)


def _colours(k: KernelWriter, y: Node, u: Node, v: Node) -> list[Node]:
    """BT.601, in the limited range."""
    grey, u, v = k.let(maximum(y, 16) * 1.164 - 16 * 1.164), k.let(u - 128), k.let(v - 128)
    rgb = grey + 1.596 * v, grey - 0.391 * u - 0.813 * v, grey + 2.018 * u
    return [k.let(clamp(x, 0, 255)) for x in rgb]


def _mixed(
    k: KernelWriter, taps: Sequence[list[Node]], shares: Tensor, index: Expr, lanes: int
) -> list[Node]:
    if len(taps) == 1:
        return taps[0]
    share = k.load(shares, index, lanes)
    return [k.let((b - a) * share + a) for a, b in zip(*taps, strict=True)]
