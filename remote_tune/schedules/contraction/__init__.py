"""A strided sum of products, which is what matmul and every form of conv2d come down to.

    out[batch, row, column] = sum over depth of a[batch, row, depth] * b[batch, depth, column]

Vectors run along the columns. This module has the parts that CPU and OpenCL share: the
description, its loops, and the packing of `b`.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor, floor_power_of_two, pieces
from remote_tune.expressions.nodes import Expr
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.live import Live
from remote_tune.workloads.numerics import Numerics

LINE_BYTES = 64  # of a cache


@dataclass(frozen=True)
class Axis:
    """A loop, and how far one step of it moves in each tensor."""

    extent: int
    a: int = 0
    b: int = 0
    out: int = 0
    bias: int = 0

    @property
    def strides(self) -> tuple[int, int, int, int]:
        return self.a, self.b, self.out, self.bias


def merged(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The fewest loops that visit the same places in the same order; at least one."""
    result: list[Axis] = []
    for axis in (axis for axis in axes if axis.extent > 1):
        if result and result[-1].strides == tuple(s * axis.extent for s in axis.strides):
            axis = dataclasses.replace(axis, extent=result.pop().extent * axis.extent)
        result.append(axis)
    return tuple(result) or (Axis(1),)


def volume(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


@dataclass(frozen=True)
class Offsets:
    """An offset into each tensor."""

    a: Expr = 0
    b: Expr = 0
    out: Expr = 0
    bias: Expr = 0

    def moved(self, axis: Axis, steps: Expr) -> "Offsets":
        here = (self.a, self.b, self.out, self.bias)
        return Offsets(
            *(x + steps * s if s else x for x, s in zip(here, axis.strides, strict=True))
        )

    def at(self, k: KernelWriter, axes: Sequence[Axis], index: Expr) -> "Offsets":
        place = self
        for axis, digit in zip(axes, k.unravel(index, [x.extent for x in axes]), strict=True):
            place = place.moved(axis, digit)
        return place


@dataclass(frozen=True)
class Border:
    """The zeros around an image, which `a` does not hold. Each pair is for a height and a width."""

    size: tuple[int, int]
    pad: tuple[int, int]  # before its first pixel
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    edges: int  # the pixels of a tile that may lie outside it


@dataclass(frozen=True)
class Contraction:
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]  # taken together, they step evenly through the output
    columns: Axis
    depth: tuple[Axis, ...]
    constant: bool  # whether `b` may be packed ahead of time
    has_spare_rows: bool = False  # whether a last tile may read `a` past its last row
    is_packed: bool = False
    border: Border | None = None  # the rows are then NHW, and the depth is HWC
    # In a model with run-time sizes, the parts that a run needs. None is all.
    live_batches: Live | None = None
    live_rows: Live | None = None
    live_columns: Expr = None

    def stopping_as(self, output: Tensor) -> "Contraction":
        """Take on the counts of an output whose last axes are the rows, and then the columns."""
        if not output.counts or self.columns.out != 1:
            return self
        last, rows = len(output.shape) - 1, volume(self.rows)
        first = max(n for n in range(last + 1) if math.prod(output.shape[n:last]) % rows == 0)
        has_columns = self.columns.extent == output.shape[-1] != output.counts[-1]
        is_batched = volume(self.batch) * rows == math.prod(output.shape[:last])
        return dataclasses.replace(
            self,
            live_batches=Live.of(output, first, volume(self.batch)) if is_batched else None,
            live_rows=Live.of(output, last, rows),
            live_columns=output.counts[-1] if has_columns else None,
        )

    @property
    def batches(self) -> Expr:
        return self.live_batches.count if self.live_batches else volume(self.batch)

    def batch_start(self, k: KernelWriter, number: Expr) -> Offsets:
        return Offsets().at(
            k, self.batch, self.live_batches.place(number) if self.live_batches else number
        )

    def panels(self, width: int) -> Expr:
        return ceil_div(
            self.columns.extent if self.live_columns is None else self.live_columns, width
        )

    @property
    def products(self) -> int:
        return volume([*self.batch, *self.rows, self.columns, *self.depth])

    @property
    def can_read_in_place(self) -> bool:
        return self.columns.b == 1 or self.columns.extent == 1

    def packed(self, width: int) -> tuple["Contraction", int]:
        """The same sums with `b` in panels of [depth][width], and the size of that buffer.

        `columns.b` becomes the stride for the first column of a panel.
        """
        depth, size = _dense(self.depth, width)
        columns = dataclasses.replace(self.columns, b=size // width)
        panels = ceil_div(columns.extent, width)
        batch, size = _dense(self.batch, size * panels, keep_shared=True)
        packed = dataclasses.replace(
            self, batch=batch, columns=columns, depth=depth, is_packed=True
        )
        return packed, size


def _dense(
    axes: Sequence[Axis], size: int, keep_shared: bool = False
) -> tuple[tuple[Axis, ...], int]:
    result: list[Axis] = []
    for axis in reversed(axes):
        shared = keep_shared and axis.b == 0
        result.insert(0, axis if shared else dataclasses.replace(axis, b=size))
        size *= 1 if shared else axis.extent
    return tuple(result), size


def panel_cases(k: KernelWriter, first: Expr, width: int, extent: int) -> Iterator[int]:
    """How many of the `width` items from `first` exist. A short last tile gets its own code."""
    if extent % width == 0 or extent < width:
        yield min(width, extent)
        return
    for whole in k.cases(first + width <= extent):
        yield width if whole else extent % width


def copy_panel_row(
    k: KernelWriter,
    source: Tensor,
    origin: Expr,
    stride: int,
    target: Tensor,
    index: Expr,
    valid: int,
    lanes: int,
) -> None:
    for start in range(0, valid, lanes):
        value = k.gather(source, origin + start * stride, lanes, valid - start, stride)
        k.store(target, index + start, value)


def pack(
    builder: ProgramBuilder, c: Contraction, b: Tensor, numerics: Numerics, width: int, lanes: int
) -> tuple[Contraction, Tensor]:
    """Copy `b` into panels: here if its values are known, or else with a kernel."""
    packed, size = c.packed(width)
    own = [axis for axis in c.batch if axis.b]
    panels, depth = ceil_div(c.columns.extent, width), volume(c.depth)
    if (values := builder.known(b)) is not None:
        axes = [*own, *c.depth, c.columns]
        numerics = Numerics.plain(b.dtype) if b.stays_narrow else numerics
        flat = np.ascontiguousarray(values, numerics.stored).reshape(-1)[b.offset :]
        strides = [axis.b * flat.itemsize for axis in axes]
        source = np.lib.stride_tricks.as_strided(flat, [axis.extent for axis in axes], strides)
        source = source.reshape(volume(own), depth, -1)
        whole = np.zeros((volume(own), panels, depth, width), numerics.multiplied)
        for panel in range(panels):
            part = source[..., panel * width : (panel + 1) * width]
            whole[:, panel, :, : part.shape[-1]] = part
        return packed, builder.constant("packed", whole.reshape(-1))
    with builder.kernel("pack", numerics.multiplied, 4 * size, setup=c.constant) as k:
        target = builder.scratch("packed", size, k.dtype)
        for step, panel, batch in k.grid(depth, panels, volume(own)):
            place = Offsets().at(k, own, batch).at(k, c.depth, step).moved(c.columns, panel * width)
            origin, index = k.let(place.b), k.let(((batch * panels + panel) * depth + step) * width)
            for valid in panel_cases(k, panel * width, width, c.columns.extent):
                copy_panel_row(k, b, origin, c.columns.b, target, index, valid, lanes)
    return packed, target


def unrolled(
    k: KernelWriter, axes: Sequence[Axis], most: int
) -> Iterator[tuple[Offsets, list[Offsets]]]:
    """Loop over the axes in blocks of up to `most` steps. Yields a block's start and its steps."""
    outer, steps = list(axes), [Offsets()]
    while outer and outer[-1].extent * len(steps) <= most:
        axis = outer.pop()
        steps = [step.moved(axis, i) for i in range(axis.extent) for step in steps]
    if not outer:
        yield Offsets(), steps
        return
    axis, factor = outer.pop(), max(1, most // len(steps))
    blocks, left = divmod(axis.extent, factor)
    inner = [step.moved(axis, i) for i in range(factor) for step in steps]
    for start in nest(k, outer, Offsets()):
        for block in k.range(blocks):
            yield start.moved(axis, block * factor), inner
        if left:
            yield start.moved(axis, blocks * factor), inner[: left * len(steps)]


def nest(k: KernelWriter, axes: Sequence[Axis], start: Offsets) -> Iterator[Offsets]:
    if not axes:
        yield start
        return
    for index in k.range(axes[0].extent):
        yield from nest(k, axes[1:], start.moved(axes[0], index))


def vector_lanes(width: int, most: int) -> int:
    """The widest vectors that make up a tile's columns."""
    return min(length for _, length in pieces(width, floor_power_of_two(most)))


def unroll_choices(depth: Sequence[Axis]) -> set[int]:
    """Small factors, and whole innermost loops, such as a convolution's taps."""
    inner = [volume(depth[start:]) for start in range(len(depth))]
    choices = {1, 2, 4, 8} if depth[-1].extent >= 8 else {1}
    return {n for n in (*choices, *inner) if n <= min(9, volume(depth))}
