"""Convolutions and matrix products.

With integers in and out, the accumulators are integers too. They are then scaled in float32, with
ties to even, as LiteRT's default kernels do. With quantised weights alone, the input keeps its
precision: a matrix stays packed, and a convolution's weights become floats.
"""

from collections.abc import Callable, Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from remote_tune.expressions.formulas import upper
from remote_tune.expressions.functions import is_float
from remote_tune.expressions.requantizing import BYTES
from remote_tune.frontends.tflite.arithmetic import centered
from remote_tune.frontends.tflite.converters import NARROW_RANGES, Call, converts
from remote_tune.graph.building import Unsupported
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import blocks, products, quantization, shapes
from remote_tune.graph.operators.windows import Slide
from remote_tune.workloads.blocks import BLOCKS


def product_layer(
    op: Call, numbers: tuple[int, int, int], multiply: Callable[[Value, Value], Value]
) -> Value:
    """Multiply the inputs that `numbers` name: data, weights, bias. Output channels come last."""
    g, (data, weights, bias) = op.g, numbers
    op.ignore("quantizedBiasType", "asymmetricQuantizeInputs")
    source, factors, result = op.scales(data), op.scales(weights), op.output_scales()
    if not (source and factors and result) or factors.scale.size > max(
        upper(op.input(weights).shape)
    ):
        x = op.real(data)
        y = multiply(x, _packed(op, weights, x.dtype) or g.cast(op.real(weights), x.dtype))
        if op.has(bias):
            offsets = op.input(bias)
            if source and factors and not is_float(offsets.dtype):
                unit = g.constant(source.scale * factors.scale.reshape(-1))
                offsets = g.map(lambda a, b: a.astype("float32") * b, offsets, unit)
            y = g.map(lambda a, b: a + b.astype(a.dtype), y, shapes.reshape(g, offsets, [-1]))
        return op.activated(y if op.output_scales() else g.cast(y, op.output().dtype))
    steps = (
        quantization.centered(g, op.input(n), g.constant(scales.zero))
        for n, scales in ((data, source), (weights, factors))
    )
    sums = multiply(*steps)
    if op.has(bias):
        offsets = g.cast(op.input(bias), "float32")
        sums = g.map(lambda a, b: a + b, sums, shapes.reshape(g, offsets, [-1]))
    ratios = source.scale * factors.scale.reshape(-1) / result.scale
    return op.rounded(g.map(lambda a, b: a * b, sums, g.constant(ratios)))


def _packed(op: Call, number: int, dtype: str) -> Value | None:
    """A product's quantised matrix, if its scales are for blocks of the sum or for all of it."""
    stored, scales = op.input(number), op.scales(number)
    if stored.data is None or stored.rank != 2 or stored.dtype not in BYTES or not scales:
        return None
    is_transposed = op.option("adjY", True)  # a FULLY_CONNECTED has no such option
    integers, steps, zeros = (
        np.atleast_2d(x) if is_transposed else np.atleast_2d(x).T
        for x in (stored.data, scales.scale, scales.zero)
    )
    bits = 4 if op.tensor(number).dtype in NARROW_RANGES else 8
    for block in (0, *BLOCKS[::-1]):
        size = block or integers.shape[1]
        firsts = [x[:, ::size] for x in (steps, zeros)]
        pairs = zip(firsts, (steps, zeros), strict=True)
        if all(
            x.size == 1 or (np.repeat(y, size, 1)[:, : x.shape[1]] == x).all() for y, x in pairs
        ):
            weights = blocks.from_integers(op.g, integers, firsts[0], firsts[1], bits, block)
            return blocks.as_floats(op.g, weights, is_transposed, dtype)
    return None


def is_same(op: Call) -> bool:
    if (padding := op.option("padding")) not in (schema.Padding.SAME, schema.Padding.VALID):
        raise Unsupported(f"with the padding {padding}")
    return bool(padding == schema.Padding.SAME)


def slides(op: Call, taps: Sequence[int], extents: Sequence[int]) -> list[Slide]:
    plain = [
        Slide(size, op.option(f"stride{axis}"), op.option(f"dilation{axis}Factor", 1))
        for size, axis in zip(taps, "DHW"[-len(taps) :], strict=True)
    ]
    pairs = zip(plain, extents, strict=True)
    return [slide.same(extent) for slide, extent in pairs] if is_same(op) else plain


def _convolved(op: Call, x: Value, weight: Value) -> Value:
    windows = slides(op, weight.shape[:-2], x.shape[1:-1])
    return products.convolve(op.g, x, weight, windows, x.shape[-1] // weight.shape[-2])


@converts("CONV_2D")
def convolve(op: Call) -> Value:
    return product_layer(
        op, (0, 1, 2), lambda x, w: _convolved(op, x, shapes.transpose(op.g, w, [1, 2, 3, 0]))
    )


@converts("DEPTHWISE_CONV_2D")
def convolve_depthwise(op: Call) -> Value:
    op.ignore("depthMultiplier")  # LiteRT too takes it from the shapes
    return product_layer(
        op, (0, 1, 2), lambda x, w: _convolved(op, x, shapes.transpose(op.g, w, [1, 2, 0, 3]))
    )


@converts("CONV_3D")
def convolve_volume(op: Call) -> Value:
    return product_layer(op, (0, 1, 2), lambda x, w: _convolved(op, x, w))


def _transposed(op: Call, order: Sequence[int]) -> Value:
    def multiply(x: Value, stored: Value) -> Value:
        weight, sizes = shapes.transpose(op.g, stored, order), op.extents(0)[1:-1]
        windows = slides(op, weight.shape[:-2], sizes)
        return products.convolve_transposed(op.g, x, weight, windows, sizes)

    return product_layer(op, (2, 1, 3), multiply)


@converts("TRANSPOSE_CONV")
def convolve_transposed(op: Call) -> Value:
    return _transposed(op, [1, 2, 3, 0])


@converts("CONV_3D_TRANSPOSE")
def convolve_volume_transposed(op: Call) -> Value:
    return _transposed(op, [0, 1, 2, 4, 3])


@converts("FULLY_CONNECTED")
def connect_fully(op: Call) -> Value:
    def multiply(x: Value, weight: Value) -> Value:
        rows = shapes.reshape(op.g, x, [-1, weight.shape[1]])
        y = products.matmul(op.g, rows, shapes.transpose(op.g, weight, [1, 0]))
        if op.option("keepNumDims"):
            return shapes.reshape(op.g, y, [*x.shape[:-1], weight.shape[0]])
        return y

    return product_layer(op, (0, 1, 2), multiply)


@converts("BATCH_MATMUL")
def multiply_batches(op: Call) -> Value:
    def turned(x: Value, option: str) -> Value:
        order = [*range(x.rank - 2), -1, -2]
        return shapes.transpose(op.g, x, order) if op.option(option) else x

    def multiply(a: Value, b: Value) -> Value:
        return products.matmul(op.g, turned(a, "adjX"), turned(b, "adjY"))

    if op.output().dtype == "int32":
        op.ignore("asymmetricQuantizeInputs")
        return multiply(*(op.g.cast(centered(op, n), "int32") for n in (0, 1)))
    return product_layer(op, (0, 1, 2), multiply)
