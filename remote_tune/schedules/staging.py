"""Kernels that rearrange a convolution's input: padding, subsampling and transposing."""

import math
from collections.abc import Sequence

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.lanes import runs
from remote_tune.compiler.tensor import Tensor, floor_power_of_two, pieces
from remote_tune.expressions.formulas import Formula, read, within
from remote_tune.expressions.nodes import Expr, select
from remote_tune.schedules import gpu_cost, loops
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.contraction import panel_cases
from remote_tune.schedules.epilogue import Epilogue
from remote_tune.schedules.limits import Limits
from remote_tune.workloads.conv2d import Conv2d

ROW_MULTIPLE = 4


def window(
    k: KernelWriter, tensor: Tensor, base: Expr, places: Sequence[int | None], safe: range
) -> Expr:
    """A vector of the elements at rising offsets from `base`, with zero for None.

    Any offset in `safe` may be read, which lets a border be made from whole vectors.
    """
    wanted = [place for place in places if place is not None]
    if not wanted:
        return k.constant(0, len(places))
    size = floor_power_of_two(min(len(safe), len(places)))
    starts: list[int] = []
    for place in wanted:
        if not starts or place >= starts[-1] + size:
            starts.append(min(place, safe.stop - size))
    vectors = [k.load(tensor, base + start, size) for start in starts]
    lane_of = {
        s + i: n * size + i for n, s in reversed(list(enumerate(starts))) for i in range(size)
    }
    picks = [len(starts) * size if place is None else lane_of[place] for place in places]
    return k.let(k.shuffle([*vectors, k.constant(0, size)], picks))


def copy_cost(conv: Conv2d, limits: Limits, size: float) -> float:
    """A GPU's time to rearrange a convolution's input into so many elements."""
    return gpu_cost.copy(limits, (math.prod(conv.input) + size) * np.dtype(conv.dtype).itemsize)


def narrowed(builder: ProgramBuilder, weights: Tensor, dtype: str) -> Tensor:
    """A model's weights that are read in place, converted once to the workload's type."""
    if weights.dtype == dtype or weights.stays_narrow or builder.known(weights) is None:
        return weights
    return builder.constant(weights.hint, builder.values(weights).astype(dtype))


def input_strides(conv: Conv2d, source: Tensor) -> dict[str, int]:
    """An input's strides by axis. In a model, it may be some channels of a wider tensor."""
    return dict(zip(conv.layout, source.strides, strict=True))


def padded_sizes(conv: Conv2d) -> dict[str, int]:
    """The sizes of `pad`'s result. NCHW rows are lengthened, so that loads stay aligned."""
    sizes = conv.padded_sizes
    if any(conv.pad) and conv.layout == "nchw":
        sizes["w"] += -sizes["w"] % ROW_MULTIPLE
    return sizes


def bordered_like(padded: Tensor, source: Tensor) -> Tensor:
    """A padded copy needs its source's elements, and its border."""
    ends = zip(padded.shape, source.shape, source.extents, strict=True)
    return padded.counted([count + (whole - own) for whole, own, count in ends])


def zeroed(formula: Formula, axis: int, count: Expr) -> Formula:
    """A formula that is 0 from a count on."""
    return formula.with_body(select(within(formula.axes[axis], count), formula.body, 0))


def zeroed_copy(builder: ProgramBuilder, limits: Limits, x: Tensor, axis: int) -> Tensor:
    """Make an operand for a sum that goes on to its bound. One with no count needs no copy."""
    counts = list(x.extents)
    if counts[axis] == x.shape[axis]:
        return x
    formula = zeroed(Formula.of(x.shape, lambda *i: read(x, i)), axis, counts[axis])
    counts[axis] = x.shape[axis]
    target = builder.scratch("zeroed", x.shape, x.dtype).counted(counts)
    loops.emit(builder, limits, "zero", formula, target)
    return target


def pad(builder: ProgramBuilder, conv: Conv2d, limits: Limits, source: Tensor) -> Tensor:
    """The input with its zero border, in the same layout."""
    if not any(conv.pad):
        return source
    sizes, padded = conv.input_sizes, padded_sizes(conv)
    if not source.is_dense or source.counts:
        target = builder.scratch("padded", [padded[axis] for axis in conv.layout], limits.dtype)
        target = bordered_like(target, source)

        def element(n: Expr, y: Expr, x: Expr, c: Expr) -> Expr:
            y, x = y - conv.pad[0], x - conv.pad[1]
            is_inside = within(y, sizes["h"]) & within(x, sizes["w"])
            return select(is_inside, read(source, (n, y, x, c)).astype(limits.dtype), 0)

        loops.emit(builder, limits, "pad", Formula.of(target.shape, element), target)
        return target
    before, after = conv.layout.split("hw")
    planes, inner = (math.prod(sizes[axis] for axis in axes) for axes in (before, after))
    top, left = conv.pad[0], conv.pad[1] * inner
    width, length = sizes["w"] * inner, padded["w"] * inner
    total, lanes = planes * padded["h"] * length, limits.lanes
    with builder.kernel("pad", limits.dtype, 4 * total) as k:
        target = builder.scratch("padded", total, k.dtype)
        # A GPU wants a work-item for each vector. A CPU copies a row with no test inside.
        spread = 1 if limits.registers else ceil_div(length, lanes)
        for x, y, plane in k.grid(spread, padded["h"], planes):
            row = k.let((plane * padded["h"] + y) * length)
            origin = k.let((plane * sizes["h"] + y - top) * width - left)
            inside = k.all(y >= top, y < top + sizes["h"])
            if limits.registers:
                for holds in k.cases(inside):
                    _fill(k, target, row, left if holds else length, lanes)
                    if holds:
                        for at, count in runs(k, width, lanes):
                            value = k.load(source, origin + left + at, count)
                            k.store(target, row + left + at, value)
                        _fill(k, target, row + (left + width), length - left - width, lanes)
                continue
            at = k.let(x * lanes)
            for whole in k.cases(k.all(inside, at >= left, at + lanes <= left + width)):
                if whole:
                    k.store(target, row + at, k.load(source, origin + at, lanes))
                    continue
                for lane in k.range(k.min(length - at, lanes)):
                    is_data = k.all(inside, at + lane >= left, at + lane < left + width)
                    for holds in k.cases(is_data):
                        value = k.load(source, origin + at + lane) if holds else k.constant(0)
                        k.store(target, row + at + lane, value)
    return target


def _fill(k: KernelWriter, target: Tensor, index: Expr, count: int, lanes: int) -> None:
    for at, length in runs(k, count, lanes):
        k.store(target, index + at, k.constant(0, length))


def subsample(builder: ProgramBuilder, conv: Conv2d, limits: Limits, source: Tensor) -> Tensor:
    """The pixels of an NCHW input that a strided 1x1 convolution reads."""
    if conv.stride == (1, 1):
        return source
    sizes, out, (down, across) = conv.input_sizes, conv.output_sizes, conv.stride
    planes, lanes = sizes["n"] * sizes["c"], min(limits.lanes, floor_power_of_two(out["w"]))
    total = planes * out["h"] * out["w"]
    with builder.kernel("subsample", limits.dtype, 4 * total) as k:
        target = builder.scratch("sampled", total, k.dtype)
        for x, y, plane in k.grid(ceil_div(out["w"], lanes), out["h"], planes):
            origin = k.let((plane * sizes["h"] + y * down) * sizes["w"] + x * (lanes * across))
            index = k.let((plane * out["h"] + y) * out["w"] + x * lanes)
            for valid in panel_cases(k, x * lanes, lanes, out["w"]):
                for start, count in pieces(valid, lanes):
                    safe = range((valid - 1) * across + 1)
                    places = [(start + lane) * across for lane in range(count)]
                    k.store(target, index + start, window(k, source, origin, places, safe))
    return target


def transpose(
    builder: ProgramBuilder, limits: Limits, source: Tensor, target: Tensor, shape: Sequence[int]
) -> None:
    """Swap the last two axes of a [batch, rows, columns] tensor."""
    (batches, rows, columns), lanes, height = shape, limits.lanes, 4
    # A CPU finishes a cache line of the source before it moves on, or it would fetch it twice.
    width, epilogue = max(lanes, 16) if limits.registers else lanes, Epilogue(target)
    with builder.kernel("transpose", limits.dtype, 4 * source.size) as k:
        for y, x, batch in k.grid(ceil_div(rows, height), ceil_div(columns, width), batches):
            origin = k.let((batch * rows + y * height) * columns + x * width)
            index = k.let((batch * columns + x * width) * rows + y * height)
            for count in panel_cases(k, y * height, height, rows):
                for valid in panel_cases(k, x * width, width, columns):
                    for start, size in pieces(valid, lanes):
                        firsts = (origin + n * columns + start for n in range(count))
                        block = [k.load(source, first, size) for first in firsts]
                        epilogue.store_rows(k, index + start * rows, block, size, 1, rows)
