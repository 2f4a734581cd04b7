"""Operators that only move elements. Most end as index arithmetic in whatever reads them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from remote_tune.expressions.formulas import Extent, clamp, is_inside, ravel, runs_of_axes, unravel
from remote_tune.expressions.nodes import (
    INDEX,
    Expr,
    apply,
    bounds,
    cast,
    constant,
    known,
    remainder,
    select,
)
from remote_tune.expressions.sizes import NotFixed, Size, as_extent, chosen, is_fixed, least, most
from remote_tune.graph.building import (
    GraphBuilder,
    Quantized,
    Unsupported,
    at_least,
    broadcast_shape,
    element,
    same_size,
)
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import assertions
from remote_tune.graph.operators.counts import counted

MAX_JOINED = 32  # more parts are joined in groups: a kernel takes only so many arguments

Move = Callable[[GraphBuilder, Value, Sequence[int]], Value]


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"axis {axis} is outside a tensor of {rank} axes")
    return int(axis) % rank


def replaced(items: Sequence[Expr], axis: int, item: Expr) -> tuple[Expr, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _keeping_integers(move: Move) -> Move:
    """Make the integers behind a dequantised tensor move with it."""

    @functools.wraps(move)
    def moved(g: GraphBuilder, x: Value, how: Sequence[int]) -> Value:
        def parameter(part: Value) -> Value:
            if math.prod(part.shape) == 1:
                return reshape(g, part, ())
            return move(g, g.constant(np.broadcast_to(np.asarray(part.data), x.shape)), how)

        result, own = move(g, x, how), g.quantized.get(x)
        if own and result is not x and (own.is_uniform or x.data is not None):
            parts = move(g, own.integers, how), parameter(own.scale), parameter(own.zero)
            g.quantized[result] = Quantized(*parts)
        return result

    return moved


@_keeping_integers
def reshape(g: GraphBuilder, x: Value, shape: Sequence[int]) -> Value:
    """Give a tensor another shape, in which one size may be -1."""
    problem = f"the shape {x.shape} cannot become {tuple(map(as_extent, shape))}"
    old = list[Extent](x.shape)
    new = [at_least(as_extent(n), 0, problem) for n in shape if n != -1]
    for shared in [n for n in new if isinstance(n, Size)]:  # it may be 0, so cancel it first
        if shared in old:
            old.remove(shared)
            new.remove(shared)
    rest = math.prod(old) // most(math.prod(new), 1)
    sizes = tuple(rest if n == -1 else most(as_extent(n), 0) for n in shape)
    same_size(math.prod(sizes), math.prod(x.shape), problem)
    if x.data is not None and is_fixed(sizes):
        return g.constant(x.data.reshape(sizes))
    whole = [(slice(None), slice(None))]
    runs = whole if is_fixed((*x.shape, *sizes)) else runs_of_axes(x.shape, sizes)

    def moved(*i: Expr) -> Expr:
        places = (unravel(ravel(i[new], sizes[new]), x.shape[old]) for old, new in runs)
        return x.at(*itertools.chain(*places))

    return g.compute(sizes, moved, x.dtype)


@_keeping_integers
def transpose(g: GraphBuilder, x: Value, order: Sequence[int]) -> Value:
    order = [axis_of(axis, x.rank) for axis in order]
    if sorted(order) != list(range(x.rank)):
        raise Unsupported(f"{order} is no order of {x.rank} axes")
    if x.data is not None:
        return g.constant(x.data.transpose(order))
    shape = [x.shape[axis] for axis in order]
    moved = g.compute(shape, lambda *i: x.at(*(i[order.index(axis)] for axis in range(x.rank))))
    if x in g.blocked and moved is not x:
        g.blocked[moved] = g.blocked[x][0], not g.blocked[x][1]
    return moved


def unsqueeze(g: GraphBuilder, x: Value, *axes: int) -> Value:
    sizes = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return reshape(g, x, sizes)


def squeeze(g: GraphBuilder, x: Value, axes: Sequence[int]) -> Value:
    """Drop some axes, or with none, all that are 1 long."""
    if not axes and any(isinstance(n, Size) and n.low <= 1 <= n.high for n in x.shape):
        raise NotFixed  # the number of axes would vary
    gone = {axis_of(axis, x.rank) for axis in axes} or {a for a, n in enumerate(x.shape) if n == 1}
    for axis in gone:
        same_size(x.shape[axis], 1, f"its axis {axis} is not 1 long")
    kept = [axis for axis in range(x.rank) if axis not in gone]
    x = counted(g, x, [1 if axis in gone else n for axis, n in enumerate(x.shape)])
    return reshape(g, x, [x.shape[axis] for axis in kept])


def stack(g: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    return concatenate(g, [unsqueeze(g, part, axis) for part in parts], axis)


def channels_last(g: GraphBuilder, x: Value) -> Value:
    return transpose(g, x, [0, *range(2, x.rank), 1])


def channels_first(g: GraphBuilder, x: Value) -> Value:
    return transpose(g, x, [0, x.rank - 1, *range(1, x.rank - 1)])


def broadcast(g: GraphBuilder, x: Value, shape: Sequence[int]) -> Value:
    sizes = broadcast_shape(x.shape, tuple(map(as_extent, shape)))
    return g.compute(sizes, lambda *i: element(x, i, sizes), x.dtype)


def tile(g: GraphBuilder, x: Value, counts: Sequence[int]) -> Value:
    shape = [size * as_extent(count) for size, count in zip(x.shape, counts, strict=True)]

    def repeated(*i: Expr) -> Expr:
        triples = zip(i, x.shape, counts, strict=True)
        return x.at(*(n if count == 1 else remainder(n, size) for n, size, count in triples))

    return g.compute(shape, repeated, x.dtype)


def stepped(part: slice, extent: Extent) -> tuple[Extent, Extent, int]:
    """Return the start, the length and the step of a Python slice."""
    if is_fixed((part.start, part.stop, extent)):
        run = range(*part.indices(extent))
        return run.start, len(run), run.step
    step = 1 if part.step is None else int(part.step)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def place(n: Extent, default: Extent) -> Extent:
        if n is None:
            return default
        far = bounds(extent)[1] + 1
        n = n if isinstance(n, Size) else min(max(int(n), -far), far)
        if isinstance(n, Size):
            n = chosen(apply("lt", n, 0), n + extent, n, n.sizes)
        elif n < 0:
            n += extent
        return least(most(n, low), high)

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = place(part.start, first), place(part.stop, last)
    return (
        start,
        (most(stop - start if step > 0 else start - stop, 0) + abs(step) - 1) // abs(step),
        step,
    )


def take(g: GraphBuilder, x: Value, slices: dict[int, slice]) -> Value:
    """Apply Python's slices, by axis."""
    runs = [stepped(slices.get(axis, slice(None)), n) for axis, n in enumerate(x.shape)]
    return g.compute(
        [length for _, length, _ in runs],
        lambda *i: x.at(*(start + n * step for n, (start, _, step) in zip(i, runs, strict=True))),
        x.dtype,
    )


def split(g: GraphBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    axis = axis_of(axis, x.rank)
    problem = f"{x.shape[axis]} elements do not split into {list(map(as_extent, sizes))}"
    sizes = [at_least(as_extent(n), 0, problem) for n in sizes]
    same_size(sum(sizes), x.shape[axis], problem)
    ends = itertools.accumulate(sizes, initial=0)
    return [take(g, x, {axis: slice(*pair)}) for pair in itertools.pairwise(ends)]


def concatenate(g: GraphBuilder, parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape] or parts
    axis = axis_of(axis, parts[0].rank)
    problem = "its inputs differ in type, or in shape off the axis"
    if len({(part.rank, part.dtype) for part in parts}) > 1:
        raise Unsupported(problem)
    columns = zip(*(replaced(part.shape, axis, 0) for part in parts), strict=True)
    shape = [functools.reduce(lambda a, b: same_size(a, b, problem), sizes) for sizes in columns]
    if all(part.data is not None for part in parts):
        return g.constant(np.concatenate([np.asarray(part.data) for part in parts], axis))
    if len(parts) > MAX_JOINED:
        groups = [parts[n : n + MAX_JOINED] for n in range(0, len(parts), MAX_JOINED)]
        return concatenate(g, [concatenate(g, group, axis) for group in groups], axis)
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))

    def joined(*i: Expr) -> Expr:
        *early, result = (
            element(part, replaced(i, axis, i[axis] - start))
            for part, start in zip(parts, starts, strict=False)
        )
        for value, end in reversed(list(zip(early, starts[1:], strict=False))):
            result = constant(select(apply("lt", i[axis], end), value, result), value.dtype)
        return result

    whole = g.compute(replaced(shape, axis, starts[-1]), joined, parts[0].dtype)
    if len(parts) == 2 and parts[0] in g.given and isinstance(starts[1], Size) and whole.rank > 2:
        g.grown[whole], g.appended[whole] = parts[0], (parts[1], axis)
        g.steps.add(parts[1].shape[axis])
        g.sizes.lengths |= {starts[-1]} if parts[0] in g.kept else set()
    return whole


def pad(
    g: GraphBuilder,
    x: Value,
    borders: Sequence[Sequence[int]],
    mode: str = "constant",
    fill: Value | None = None,
) -> Value:
    """Pad each axis before and after, in NumPy's modes. A negative border cuts first."""
    borders = [[as_extent(n) for n in pair] for pair in borders]
    if mode != "constant":
        cuts = {
            axis: slice(most(-before, 0), most(size - most(-after, 0), 0))
            for axis, (size, (before, after)) in enumerate(zip(x.shape, borders, strict=True))
        }
        x, borders = take(g, x, cuts), [[most(n, 0) for n in pair] for pair in borders]
    shape = [size + sum(pair) for size, pair in zip(x.shape, borders, strict=True)]

    def padded(*i: Expr) -> Expr:
        places = [known(n - before) for n, (before, _) in zip(i, borders, strict=True)]
        axes = [axis for axis, pair in enumerate(borders) if pair != [0, 0]]
        if mode != "constant":
            for axis in axes:
                places[axis] = _folded(mode, places[axis], x.shape[axis])
            return x.at(*places)
        outside = constant(0, x.dtype) if fill is None else element(fill, [0] * fill.rank)
        is_own = is_inside([places[n] for n in axes], [x.shape[n] for n in axes])
        return select(0 not in x.shape and is_own, x.at(*places), outside)

    return g.compute(shape, padded, x.dtype)


def _folded(mode: str, n: Expr, size: Extent) -> Expr:
    low, high = bounds(n)
    if mode == "edge" or size == 1:
        return clamp(n, 0, size - 1)
    if mode == "wrap":
        return remainder(n if is_fixed([size]) else n + max(-low, 0) * size, size)
    if mode not in ("reflect", "symmetric"):
        raise Unsupported(f"it pads in the mode {mode!r}")
    repeat = int(mode == "symmetric")
    period = 2 * (size - 1 + repeat)
    if isinstance(period, Size):
        n = remainder(apply("max", n, -n - repeat), most(period, 0))
    else:
        n = apply("max", n, -n - repeat) if -period <= low and high < period else n % period
    return apply("min", n, period - repeat - n)


def counting(g: GraphBuilder, length: Extent, dtype: str) -> Value:
    """Make the row 0, 1, 2 and so on."""
    return g.compute([length], lambda n: constant(cast(n, dtype), dtype), dtype)


def position(index: Expr, size: int) -> Expr:
    """Turn an integer element into a coordinate. A negative one counts from the end."""
    if index.op == "const":
        return clamp(index.value + size if index.value < 0 else index.value, 0, bounds(size)[1] - 1)
    n = index.astype(INDEX)
    return clamp(select(n < 0, n + size, n), 0, size - 1)


def reversed_within(g: GraphBuilder, x: Value, lengths: Value, time: int, batch: int) -> Value:
    """Reverse each sequence up to its length, and leave the rest as it is."""
    assertions.require_within(g, lengths, 0, x.shape[time], "a length")

    def moved(*i: Expr) -> Expr:
        length = position(element(lengths, [i[batch]]), x.shape[time] + 1)
        return x.at(*replaced(i, time, select(i[time] < length, length - 1 - i[time], i[time])))

    return g.compute(x.shape, moved, x.dtype)


def gather(g: GraphBuilder, x: Value, indices: Value, axis: int, batch_axes: int = 0) -> Value:
    """Gather as `numpy.take` does. The first `batch_axes` axes are shared with the indices."""
    axis = axis_of(axis, x.rank)
    picked = indices.shape[batch_axes:]
    shape = (*x.shape[:axis], *picked, *x.shape[axis + 1 :])

    def gathered(*i: Expr) -> Expr:
        index = element(indices, [*i[:batch_axes], *i[axis : axis + len(picked)]])
        return x.at(*i[:axis], position(index, x.shape[axis]), *i[axis + len(picked) :])

    return g.compute(shape, gathered, x.dtype)


def gather_nd(g: GraphBuilder, x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """Gather slices whose coordinates after the batch lie along the indices' last axis."""
    *outer, depth = indices.shape
    sizes = x.shape[batch_axes : batch_axes + depth]

    def gathered(*i: Expr) -> Expr:
        places = (position(element(indices, [*i[: len(outer)], n]), s) for n, s in enumerate(sizes))
        return x.at(*i[:batch_axes], *places, *i[len(outer) :])

    return g.compute((*outer, *x.shape[batch_axes + depth :]), gathered, x.dtype)
