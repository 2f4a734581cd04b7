"""Quantised operators, with ONNX Runtime's rounding: a float32 product, and ties to even.

Sums that no int8 workload can take use the float ones, in slices so shallow that each is exact.
"""

import functools
import operator
from collections.abc import Callable

import numpy as np

from remote_tune.expressions import functions as f
from remote_tune.expressions.formulas import clamp
from remote_tune.expressions.nodes import Expr, Node, apply, select
from remote_tune.frontends.onnx.calls import Call, converts, dtype_of
from remote_tune.frontends.onnx.convolutions import biased, slides_of, taps_first
from remote_tune.frontends.onnx.elementwise import aligned
from remote_tune.graph.building import DTYPES, GraphBuilder, Unsupported
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import blocks, integers, products, quantization, reductions, shapes
from remote_tune.graph.operators.shapes import axis_of, replaced

EXACT_BELOW = 1 << 24  # float32 holds every integer up to here
BYTE_SPAN = 255  # the most that a byte differs from its zero point


def note_scale(call: Call, x: Value, scale: Value | None = None, zero: Value | None = None) -> None:
    parts = [None if part is None else part.data for part in (scale, zero)]
    numbers = [part.item() for part in parts if part is not None and part.size == 1]
    if len(numbers) == 2:
        call.scales[x] = (float(numbers[0]), int(numbers[1]))
    call.scales.setdefault(x, None)


def _spread(g: GraphBuilder, call: Call, parameter: Value) -> Value:
    """Shape a scale or a zero point to broadcast against the first input."""
    x, axis, block = call[0], call.get("axis", 1), call.get("block_size", 0)
    if parameter.shape in ((), (1,)):
        return shapes.reshape(g, parameter, ())
    axis = axis_of(axis, x.rank)
    if not block:
        return aligned(g, parameter, axis, x.rank)
    if parameter.shape != replaced(x.shape, axis, -(-x.shape[axis] // block)):
        raise Unsupported("its scales do not match its blocks")
    return g.compute(x.shape, lambda *i: parameter.at(*replaced(i, axis, i[axis] // block)))


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(g: GraphBuilder, call: Call) -> Value:
    call.accept("saturate")  # for 8-bit floats
    call.choice("precision", (0, 1))
    dtype = dtype_of(code) if (code := call.get("output_dtype")) else "uint8"
    scale, zero = call[1], call.optional(2) or g.constant(0, dtype)
    if zero.dtype not in DTYPES or f.is_float(zero.dtype):
        raise Unsupported(f"it uses the type {zero.dtype}")
    result = quantization.quantize(g, call[0], _spread(g, call, scale), _spread(g, call, zero))
    note_scale(call, result, scale, zero)
    return result


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(g: GraphBuilder, call: Call) -> Value:
    x, scale, zero = call[0], call[1], call.optional(2) or g.constant(0, "int32")
    dtype = dtype_of(code) if (code := call.get("output_dtype")) else scale.dtype
    note_scale(call, x, scale, zero)
    if (weights := _in_blocks(g, call, x, scale, zero, dtype)) is not None:
        return weights
    step = _spread(g, call, g.cast(scale, "float32"))
    if "float" in x.dtype:
        return g.cast(g.map(operator.mul, g.cast(x, "float32"), step), dtype)
    x, zero = (part if part.dtype in DTYPES else g.cast(part, "int8") for part in (x, zero))
    return g.cast(quantization.dequantize(g, x, step, _spread(g, call, zero)), dtype)


def _in_blocks(
    g: GraphBuilder, call: Call, x: Value, scale: Value, zero: Value, dtype: str
) -> Value | None:
    """Keep a matrix packed if it has four bits, or has blocks. Other int8 ones may meet int8."""
    bits, block = (
        {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(x.dtype),
        call.get("block_size"),
    )
    if x.data is None or scale.data is None or zero.data is None or x.rank != 2 or 0 in x.shape:
        return None
    if not bits or not (blocks.can_pack(bits, block) if block else bits == 4):
        return None
    # Blocks lie along the sum. With none, the axis is that of the columns.
    axis = axis_of(call.get("axis", 1), 2)
    is_transposed = axis == 1 if block else axis == 0 and scale.data.size > 1
    arrays = [
        y if y.ndim == 2 else y.reshape((-1, 1) if is_transposed else (1, -1))
        for y in (x.data, scale.data, zero.data)
    ]
    integers, scales, zeros = (y if is_transposed else y.T for y in arrays)
    return blocks.as_floats(
        g, blocks.from_integers(g, integers, scales, zeros, bits, block or 0), is_transposed, dtype
    )


def scale_by_range(g: GraphBuilder, x: Value, keep_axes: bool = False) -> tuple[Value, Value]:
    """Find the scale and the zero point with which uint8 spans a tensor's values and 0."""
    axes = range(x.rank)
    low = reductions.reduce(g, "min", x, axes, keep_axes, finish=lambda v: f.minimum(v, 0))
    high = reductions.reduce(g, "max", x, axes, keep_axes, finish=lambda v: f.maximum(v, 0))
    scale = g.map(lambda a, b: select(f.equal(a, b), 1, (b - a) / BYTE_SPAN), low, high)
    zero = g.map(lambda a, s: apply("rint", clamp(-a / s, 0, 255)).astype("uint8"), low, scale)
    return scale, zero


def quantized_by_range(g: GraphBuilder, call: Call, x: Value) -> list[Value]:
    """Return the tensor in uint8, its scale and its zero point."""
    scale, zero = scale_by_range(g, x)
    result = quantization.quantize(g, x, scale, zero)
    note_scale(call, result)
    return [result, scale, zero]


@converts("DynamicQuantizeLinear")
def dynamic_quantize(g: GraphBuilder, call: Call) -> list[Value]:
    return quantized_by_range(g, call, call[0])


def centred(g: GraphBuilder, x: Value, zero: Value | None) -> Value:
    if x.dtype not in ("int8", "uint8"):
        raise Unsupported(f"it uses the type {x.dtype}")
    return quantization.centered(g, x, zero or g.constant(0, x.dtype))


def _exact_sum(
    g: GraphBuilder, weight: Value, taps: int, partial: Callable[[slice], Value]
) -> Value:
    """Add up `partial` over slices of the weight's last axis but one, and the `taps` before it."""
    if (exact := integers.exact_sums(g, partial(slice(None)))) is not None:
        return exact
    depth, axes = weight.shape[-2], tuple(range(weight.rank - 2 - taps, weight.rank - 1))
    sizes = np.broadcast_to(BYTE_SPAN if weight.data is None else np.abs(weight.data), weight.shape)
    step = max(depth, 1)
    while True:
        parts = [slice(start, start + step) for start in range(0, max(depth, 1), step)]
        most = max(sizes[..., part, :].sum(axes, dtype=float).max(initial=0) for part in parts)
        if most * BYTE_SPAN <= EXACT_BELOW:
            sums = [g.cast(partial(part), "int32") for part in parts]
            return functools.reduce(lambda a, b: g.map(operator.add, a, b), sums)
        if step == 1:
            raise Unsupported("its window is too large to sum exactly")
        step = -(-step // 2)


def _by_row(g: GraphBuilder, parameter: Value | None, a: Value) -> Value | None:
    is_list = parameter is not None and parameter.rank == 1 < a.rank
    return aligned(g, parameter, 0, 2) if parameter is not None and is_list else parameter


def integer_product(
    g: GraphBuilder, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None
) -> Value:
    left, right = centred(g, a, _by_row(g, a_zero, a)), centred(g, b, b_zero)
    columns = aligned(g, right, 0, 2)

    def partial(part: slice) -> Value:
        rows = shapes.take(g, right, {max(right.rank - 2, 0): part})
        return products.matmul(g, shapes.take(g, left, {left.rank - 1: part}), rows)

    if left.shape[-1] != columns.shape[-2]:
        raise Unsupported(f"{a.shape} and {b.shape} cannot be multiplied")
    return _exact_sum(g, columns, 0, partial)


def _integer_convolution(
    g: GraphBuilder, call: Call, x_zero: Value | None, weight: Value, weight_zero: Value | None
) -> Value:
    """Convolve into int32, with the result's channels last."""
    slides, groups = slides_of(call, weight.shape[2:], call[0].shape[2:]), call.get("group", 1)
    x = centred(g, shapes.channels_last(g, call[0]), x_zero)
    taps = centred(g, taps_first(g, weight), weight_zero)
    grouped = shapes.reshape(g, x, (*x.shape[:-1], groups, taps.shape[-2]))

    def partial(part: slice) -> Value:
        some = shapes.reshape(g, shapes.take(g, grouped, {x.rank: part}), (*x.shape[:-1], -1))
        own = shapes.take(g, taps, {taps.rank - 2: part})
        return products.convolve(g, x if own is taps else some, own, slides, groups)

    return _exact_sum(g, taps, len(slides), partial)


def requantized(
    g: GraphBuilder, call: Call, sums: Value, factor: Value, scale: Value, zero: Value
) -> Value:
    """Round accumulators, whose unit is `factor`, to the result's scale and zero point."""
    limits = np.iinfo(zero.dtype)

    def rounded(total: Node, multiplier: Node, origin: Node) -> Expr:
        steps = apply("rint", total.astype("float32") * multiplier) + origin.astype("float32")
        return clamp(steps, limits.min, limits.max).astype(zero.dtype)

    multiplier = g.map(operator.truediv, factor, g.cast(scale, "float32"))
    result = g.map(rounded, sums, multiplier, zero)
    note_scale(call, result, scale, zero)
    return result


def unit_of(g: GraphBuilder, a_scale: Value, b_scale: Value) -> Value:
    return g.map(operator.mul, g.cast(a_scale, "float32"), g.cast(b_scale, "float32"))


@converts("MatMulInteger")
def matmul_integer(g: GraphBuilder, call: Call) -> Value:
    note_scale(call, call[0])
    return integer_product(g, call[0], call.optional(2), call[1], call.optional(3))


@converts("QLinearMatMul")
def qlinear_matmul(g: GraphBuilder, call: Call) -> Value:
    note_scale(call, call[0], call[1], call[2])
    sums = integer_product(g, call[0], call[2], call[3], call[5])
    factor = unit_of(g, _by_row(g, call[1], call[0]) or call[1], call[4])
    return requantized(g, call, sums, factor, call[6], call[7])


@converts("ConvInteger")
def conv_integer(g: GraphBuilder, call: Call) -> Value:
    note_scale(call, call[0])
    sums = _integer_convolution(g, call, call.optional(2), call[1], call.optional(3))
    return shapes.channels_first(g, sums)


@converts("QLinearConv")
def qlinear_conv(g: GraphBuilder, call: Call) -> Value:
    note_scale(call, call[0], call[1], call[2])
    sums = biased(g, _integer_convolution(g, call, call[2], call[3], call[5]), call.optional(8))
    last = requantized(g, call, sums, unit_of(g, call[1], call[4]), call[6], call[7])
    note_scale(call, result := shapes.channels_first(g, last), call[6], call[7])
    return result
