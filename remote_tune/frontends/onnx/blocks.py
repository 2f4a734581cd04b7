"""ONNX Runtime's operators on weights that are quantised in blocks."""

import numpy as np

from remote_tune.expressions.arrays import Array
from remote_tune.expressions.nodes import Expr
from remote_tune.frontends.onnx.calls import Call, converts
from remote_tune.frontends.onnx.convolutions import biased
from remote_tune.frontends.onnx.quantized import note_scale
from remote_tune.graph.building import GraphBuilder, Unsupported, element
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import assertions, blocks, shapes

INT8_ACCURACY = 4  # the level at which a file allows its activations to be rounded


def _format(call: Call, block: int) -> tuple[int, int]:
    bits, block = call.get("bits", 4), call.get("block_size", block)
    if not blocks.can_pack(bits, block):
        raise Unsupported(f"it has {bits} bits in blocks of {block}, and not 4 or 8 in 16 to 256")
    return bits, block


def _zero_points(call: Call, rows: int, count: int, bits: int) -> Array | None:
    """Those of four bits come two to a byte, and each row starts a new one."""
    if (stored := call.known(3, "zero_points")) is None:
        return None
    stored = stored.reshape(rows, -1)
    if stored.dtype == np.uint8 and bits == 4:
        return np.stack([stored & 15, stored >> 4], -1).reshape(rows, -1)[:, :count]
    return stored


@converts("com.microsoft.MatMulNBits")
def matmul_bits(g: GraphBuilder, call: Call) -> Value:
    (bits, block), depth, columns = _format(call, 0), call.need("K"), call.need("N")
    zeros = _zero_points(call, columns, -(-depth // block), bits)
    data, scales = call.constant(1, "B").reshape(columns, -1), call.constant(2, "scales")
    order = call.known(4, "g_idx")
    if order is not None and not np.array_equal(order[:depth], np.arange(depth) // block):
        raise Unsupported("its 'g_idx' puts the weights in other blocks than their own")
    weights = blocks.packed(g, data, scales, zeros, bits, block, depth)
    # ONNX Runtime has no int8 kernel for zero points that are floats.
    is_rounded = (
        call.get("accuracy_level") == INT8_ACCURACY and weights.format.zero_points != "float32"
    )
    if is_rounded:
        note_scale(call, call[0])
    product = blocks.multiply(g, call[0], weights, "int8" if is_rounded else "float32")
    bias = call.optional(5)
    return g.cast(biased(g, product, bias and g.cast(bias, "float32")), call[0].dtype)


@converts("com.microsoft.GatherBlockQuantized")
def gather_blocks(g: GraphBuilder, call: Call) -> Value:
    (bits, block), data, indices = _format(call, 128), call.constant(0, "data"), call[1]
    axes = (
        shapes.axis_of(call.get(x, n), data.ndim)
        for n, x in enumerate(("gather_axis", "quantize_axis"))
    )
    if data.ndim != 2 or tuple(axes) != (0, 1):
        raise Unsupported(
            "it takes something other than rows, with blocks along them, from a table"
        )
    scales, rows = call.constant(2, "scales"), len(data)
    zeros = _zero_points(call, rows, scales.shape[1], bits)
    if data.dtype == np.uint8:
        weights = blocks.packed(g, data, scales, zeros, bits, block, data.shape[1] * 8 // bits)
    else:
        weights = blocks.from_integers(
            g, data, scales, np.zeros(()) if zeros is None else zeros, 4, block
        )
    assertions.require_indices(g, indices, rows, from_end=True)

    def looked_up(*i: Expr) -> Expr:
        row = shapes.position(element(indices, i[:-1]), rows)
        return blocks.element(weights, i[-1], row).astype(call[2].dtype)

    return g.compute((*indices.shape, weights.shape[0]), looked_up, call[2].dtype)
