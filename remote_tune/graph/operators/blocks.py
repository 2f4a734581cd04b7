"""Weights that are quantised in blocks. They are packed once, for products and lookups alike."""

import hashlib
from collections.abc import Sequence

import numpy as np

from remote_tune.errors import UsageError
from remote_tune.expressions.arrays import Array, evaluate, exact_float16
from remote_tune.expressions.formulas import Formula, upper
from remote_tune.expressions.nodes import Expr, cast
from remote_tune.graph.building import Blocked, GraphBuilder, Unsupported, same_size
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.workloads.blocks import BITS, BLOCKS, PANEL, BlockFormat, BlockMatmul


def can_pack(bits: int, block: int) -> bool:
    return bits in BITS and block in BLOCKS


def packed(
    g: GraphBuilder,
    data: Array,
    scales: Array,
    zeros: Array | None,
    bits: int,
    block: int,
    depth: int,
) -> Blocked:
    """Pack a row of bytes for each column, lowest bits first, with its blocks' scales and zeros."""
    columns, middle = len(data), 1 << bits - 1
    zeros = None if zeros is None or (zeros == middle).all() else zeros.reshape(columns, -1)
    halves = exact_float16(scales)
    scales = (scales.astype(np.float32) if halves is None else halves).reshape(columns, -1)
    zero_points = "" if zeros is None else "uint8" if zeros.dtype.kind in "iu" else "float32"
    it, data = BlockFormat(bits, block, zero_points, scales.dtype.name), data.reshape(columns, -1)
    extra = it.blocks(depth) * block * bits // 8 - data.shape[1]
    if not 0 <= extra < block or any(
        x is not None and x.shape[1] != it.blocks(depth) for x in (scales, zeros)
    ):
        raise Unsupported("its scales or zero points do not match its blocks")
    words = np.ascontiguousarray(np.pad(data, [(0, 0), (0, extra)]) if extra else data).view("<i4")
    parts = {"b": words, "scales": scales} | (
        {} if zeros is None else {"zeros": zeros.astype(zero_points)}
    )
    # A table of embeddings is often the last product's weights too.
    key = (
        it,
        depth,
        columns,
        *(hashlib.sha256(np.ascontiguousarray(x).data).digest() for x in parts.values()),
    )
    if key not in g.packings:
        tensors = {name: g.constant(it.packed(x)) for name, x in parts.items()}
        g.packings[key] = Blocked(it, (depth, columns), tensors)
    return g.packings[key]


def from_integers(
    g: GraphBuilder, integers: Array, scales: Array, zeros: Array, bits: int, block: int
) -> Blocked:
    """Pack a row of integers for each column. With a `block` of 0, each has one scale and zero."""
    (columns, depth), middle = integers.shape, 1 << bits - 1
    shift = 0 if integers.dtype.name.startswith("u") else middle
    block = block or min(BLOCKS, key=lambda size: -(-depth // size) * (size * bits + 32))
    scales, zeros = (np.broadcast_to(x, (columns, -(-depth // block))) for x in (scales, zeros))
    data = integers.astype(np.uint8) + np.uint8(shift)
    if bits == 4:
        data = np.pad(data & 15, [(0, 0), (0, depth % 2)])
        data = (data[:, ::2] | data[:, 1::2] << 4).astype(np.uint8, copy=False)
    return packed(g, data, scales, zeros.astype(np.int16) + shift, bits, block, depth)


def element(weights: Blocked, step: Expr, column: Expr) -> Expr:
    """One weight, in float32."""
    it, panel, lane = weights.format, column // PANEL, column % PANEL
    word = weights.tensors["b"].at(panel, step // it.per_word, lane)
    integer = (word >> cast(step % it.per_word * it.bits, "int32") & 2 * it.middle - 1).astype(
        "float32"
    )
    own = {
        name: x.at(panel, step // it.block, lane).astype("float32")
        for name, x in weights.tensors.items()
    }
    return (integer - own.get("zeros", it.middle)) * own["scales"]


def as_floats(
    g: GraphBuilder, weights: Blocked, is_transposed: bool, dtype: str = "float32"
) -> Value:
    """The weights as a tensor, of depth x columns unless it is transposed.

    It is a formula and no constant, so it takes no memory if only products and lookups read it.
    """
    order = slice(None, None, -1 if is_transposed else 1)
    output = Value(g.constant(0).name, weights.shape[order], dtype)
    formula = Formula.of(output.shape, lambda *i: element(weights, *i[order]).astype(dtype))
    g.operations.append(Compute((g.origin,), output, formula))
    g.blocked[output] = weights, is_transposed
    return output


def as_constant(g: GraphBuilder, x: Value) -> Value:
    """Work out what `as_floats` gave, for an operator that needs the numbers themselves."""
    weights, is_transposed = g.blocked[x]
    formula = Formula.of(weights.shape, lambda *i: element(weights, *i))
    values = evaluate(formula, lambda source: source.data).astype(x.dtype)
    return g.constant(values.T if is_transposed else values)


def multiply(g: GraphBuilder, a: Value, weights: Blocked, activations: str = "float32") -> Value:
    """Multiply rows by the weights. The result is float32."""
    depth, columns = weights.shape
    same_size(a.shape[-1], depth, f"{a.shape} and {weights.shape} cannot be multiplied")
    rows: Sequence[Expr] = a.shape[:-1] or (1,)
    left = g.compute((*rows, depth), lambda *i: a.at(*i[-a.rank :]).astype("float32"), "float32")
    if 0 in rows:
        return g.compute((*rows, columns), lambda *_: 0, "float32")
    try:
        workload = BlockMatmul(upper(left.shape), weights.shape, weights.format, activations)
    except UsageError as error:
        raise Unsupported(str(error)) from None
    output = g.value((*rows, columns), "float32")
    g.operations.append(TunedLayer((g.origin,), output, workload, {"a": left, **weights.tensors}))
    return output if a.rank > 1 else g.compute([columns], lambda n: output.at(0, n))
