"""Convolutions and matrix products. Channels come last, and weights are [taps..., in, out].

Whatever the tuned workloads can compute becomes one of them. The rest is a plain sum.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

from remote_tune.errors import UsageError
from remote_tune.expressions import formulas
from remote_tune.expressions.formulas import Extent, is_inside, upper
from remote_tune.expressions.functions import is_float
from remote_tune.expressions.nodes import Expr, Node, cast, select
from remote_tune.expressions.sizes import is_fixed
from remote_tune.graph.building import (
    GraphBuilder,
    Unsupported,
    broadcast_shape,
    element,
    same_size,
)
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import blocks, shapes, windows
from remote_tune.graph.operators.counts import counted
from remote_tune.graph.operators.integers import Factors
from remote_tune.graph.operators.reductions import widened
from remote_tune.graph.operators.windows import Slide
from remote_tune.workloads.base import REDUCED, Operator
from remote_tune.workloads.conv2d import Conv2d
from remote_tune.workloads.matmul import MAX_AXES, Matmul


def matmul(g: GraphBuilder, a: Value, b: Value) -> Value:
    """Multiply as `numpy.matmul` does."""
    problem = f"{a.dtype} {a.shape} and {b.dtype} {b.shape} cannot be multiplied"
    if min(a.rank, b.rank) < 1 or a.dtype != b.dtype:
        raise Unsupported(problem)
    if b in g.blocked and not g.blocked[b][1]:
        return g.cast(blocks.multiply(g, a, g.blocked[b][0]), a.dtype)
    a, b = (blocks.as_constant(g, x) if x in g.blocked else x for x in (a, b))
    depth = same_size(a.shape[-1], b.shape[axis := max(b.rank - 2, 0)], problem)
    a, b = (
        counted(g, a, (*a.shape[:-1], depth)),
        counted(g, b, shapes.replaced(b.shape, axis, depth)),
    )
    if a.data is not None and b.data is not None:
        return g.constant(a.data @ b.data)
    if a.rank == 1 or b.rank == 1:
        left = shapes.reshape(g, a, (1, *a.shape)) if a.rank == 1 else a
        result = matmul(g, left, shapes.reshape(g, b, (*b.shape, 1)) if b.rank == 1 else b)
        columns = b.shape[-1:] if b.rank > 1 else ()
        return shapes.reshape(g, result, (*result.shape[:-2], *a.shape[-2:-1], *columns))
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    a, b = (_stretched(g, x, shape) for x in (a, b))
    if b.rank == 2 and len(shape) <= MAX_AXES and (factors := Factors.of(g, a, b)):
        return factors.product(g, lambda w: _product(g, factors.input, w, shape[:-1]), 1, False)
    if is_float(a.dtype) and len(shape) <= MAX_AXES and 0 not in (*a.shape, *b.shape):
        return _product(g, a, b, shape[:-1])

    def total(*i: Expr) -> Node:
        left, right = i[len(i) - a.rank : -1], i[len(i) - b.rank : -2]
        return formulas.reduce(
            "add", a.shape[-1:], lambda k: a.at(*left, k) * b.at(*right, k, i[-1])
        )

    return g.compute(shape, total, a.dtype)


def _stretched(g: GraphBuilder, x: Value, shape: Sequence[Extent]) -> Value:
    """Give an operand the product's batches, wherever it does not have exactly one matrix."""
    batch = (
        n if n == 1 else whole for n, whole in zip(x.shape[:-2], shape[-x.rank :], strict=False)
    )
    own = (*batch, *x.shape[-2:])
    return x if own == x.shape else g.compute(own, lambda *i: element(x, i, own), x.dtype)


def convolve(
    g: GraphBuilder, x: Value, weight: Value, slides: Sequence[Slide], groups: int = 1
) -> Value:
    _check(x, weight, weight.shape[-2] * groups, weight.shape[-1], groups)
    shape = (x.shape[0], *windows.counts(slides, x), weight.shape[-1])
    borders = [(slide.before, slide.after) for slide in slides]
    bare = [dataclasses.replace(slide, before=0, after=0) for slide in slides]
    if not all(map(is_fixed, borders)):
        inside = shapes.pad(g, x, [(0, 0), *borders, (0, 0)])
        if known := g.quantized.get(x):
            fill = g.cast(known.zero, known.integers.dtype)
            integers = shapes.pad(g, known.integers, [(0, 0), *borders, (0, 0)], fill=fill)
            g.quantized[inside] = dataclasses.replace(known, integers=integers)
        return convolve(g, inside, weight, bare, groups)
    if any(min(pair) < 0 for pair in borders):
        cuts = [(min(slide.before, 0), min(slide.after, 0)) for slide in slides]
        rest = [
            dataclasses.replace(s, before=max(s.before, 0), after=max(s.after, 0)) for s in slides
        ]
        return convolve(g, shapes.pad(g, x, [(0, 0), *cuts, (0, 0)]), weight, rest, groups)
    if weight.data is None or not is_float(x.dtype) or len(slides) > 2 or 0 in x.shape:
        return _summed(g, x, weight, slides, groups, shape)
    if len(slides) == 1:
        flat = shapes.reshape(g, x, (x.shape[0], 1, *x.shape[1:]))
        taps = shapes.reshape(g, weight, (1, *weight.shape))
        return shapes.reshape(g, convolve(g, flat, taps, [Slide(1), *slides], groups), shape)
    if (factors := Factors.of(g, x, weight)) is None:
        return _convolution(g, x, weight, slides, groups, 0)
    stored, zero = factors.input, 0
    if factors.zero.data is None:
        fill = g.cast(factors.zero, "int8")
        stored, slides = shapes.pad(g, stored, [(0, 0), *borders, (0, 0)], fill=fill), bare
    elif any(map(any, borders)):
        zero = int(factors.zero.data)
    return factors.product(
        g, lambda w: _convolution(g, stored, w, slides, groups, zero), groups, bool(zero)
    )


def _convolution(
    g: GraphBuilder, x: Value, weight: Value, slides: Sequence[Slide], groups: int, zero: int
) -> Value:
    down, across = slides
    shape = (x.shape[0], *windows.counts(slides, x), weight.shape[-1])
    stride, dilation = (down.stride, across.stride), (down.dilation, across.dilation)
    pad = (down.before, across.before, down.after, across.after)
    create = partial(Conv2d, stride=stride, pad=pad, dilation=dilation, groups=groups, zero=zero)
    return _tuned(g, shape, partial(create, layout="nhwc"), input=x, weight=weight)


def _product(g: GraphBuilder, a: Value, b: Value, rows: Sequence[int]) -> Value:
    create = partial(Matmul, constant="" if b.data is None else "b")
    return _tuned(g, (*rows, b.shape[-1]), create, a=a, b=b)


def _tuned(
    g: GraphBuilder, shape: Sequence[int], create: Callable[..., Operator], **operands: Value
) -> Value:
    """Add a layer for the workload that `create` makes from the two operands' shapes."""
    left, right = operands.values()
    output, limits = g.value(shape, left.dtype.replace("int8", "int32")), {}
    if left.dtype == "int8" and right.data is not None:
        least, most = int(right.data.min()), int(right.data.max())
        limits = {"symmetric": least > -128, "reduce_range": max(-least, most) <= REDUCED}
    try:
        workload = create(upper(left.shape), upper(right.shape), dtype=left.dtype, **limits)
    except UsageError as error:
        raise Unsupported(str(error)) from None
    g.operations.append(TunedLayer((g.origin,), output, workload, operands))
    return output


def _check(x: Value, weight: Value, inputs: int, outputs: int, groups: int) -> None:
    if (x.rank, x.dtype, x.shape[-1]) != (weight.rank, weight.dtype, inputs):
        raise Unsupported("its weights do not match its input's axes, channels or type")
    if groups < 1 or inputs % groups or outputs % groups:
        raise Unsupported(f"its channels do not divide into {groups} groups")


def _summed(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    slides: Sequence[Slide],
    groups: int,
    shape: Sequence[int],
) -> Value:
    def element(batch: Expr, *i: Expr) -> Expr:
        first = i[-1] // (shape[-1] // groups) * weight.shape[-2]

        def term(*steps: Expr) -> Node:
            at = windows.places(slides, i[:-1], steps[:-1])
            value = x.at(batch, *at, first + steps[-1])
            value = select(is_inside(at, x.shape[1:-1]), value, 0)
            return widened(value) * widened(weight.at(*steps, i[-1]))

        return cast(formulas.reduce("add", weight.shape[:-1], term), x.dtype)

    return g.compute(shape, element, x.dtype)


def convolve_transposed(
    g: GraphBuilder,
    x: Value,
    weight: Value,
    slides: Sequence[Slide],
    sizes: Sequence[int],
    groups: int = 1,
) -> Value:
    """Add input `n` times tap `t` to output `slide.place(n, t)`. Outputs have `sizes`.

    The weight has all the inputs, and one group's outputs. Outputs that lie a whole stride apart
    use the same taps. So this is an ordinary convolution with channels for each such phase.
    """
    _check(x, weight, weight.shape[-2], weight.shape[-1] * groups, groups)
    strides, width = [slide.stride for slide in slides], weight.shape[-1]
    phases, depth = math.prod(strides), x.shape[-1] // groups
    firsts = [slide.before // slide.stride for slide in slides]
    plain = []
    for slide, first, size, extent in zip(slides, firsts, sizes, x.shape[1:-1], strict=True):
        taps, last = -(-slide.reach // slide.stride), (slide.before + size - 1) // slide.stride
        plain.append(Slide(taps, before=taps - 1 - first, after=last + 1 - extent))

    def tap(*i: Expr) -> Expr:
        *steps, channel, column = i
        group, *phase, output = formulas.unravel(column, [groups, *strides, width])
        pairs = zip(slides, plain, steps, phase, strict=True)
        spans = [(p.size - 1 - step) * s.stride + own for s, p, step, own in pairs]
        exists = is_inside(spans, [slide.reach for slide in slides])
        for span, slide in zip(spans, slides, strict=True):
            exists = exists & (span % slide.dilation < 1)
        taps = (span // slide.dilation for span, slide in zip(spans, slides, strict=True))
        return select(exists, weight.at(*taps, group * depth + channel, output), 0)

    spread = g.compute([*(slide.size for slide in plain), depth, groups * phases * width], tap)
    sums = convolve(g, x, spread, plain, groups)

    def element(batch: Expr, *i: Expr) -> Node:
        shifted = [n + slide.before for n, slide in zip(i, slides, strict=False)]
        at = (
            n // stride - first for n, stride, first in zip(shifted, strides, firsts, strict=True)
        )
        phase = formulas.ravel([n % s for n, s in zip(shifted, strides, strict=True)], strides)
        return sums.at(batch, *at, (i[-1] // width * phases + phase) * width + i[-1] % width)

    return g.compute((x.shape[0], *sizes, groups * width), element, x.dtype)
