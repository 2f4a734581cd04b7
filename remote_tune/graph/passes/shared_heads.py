"""Attention reads a cache where it lies: its heads are not repeated, and its keys not scaled."""

import dataclasses
import math

from remote_tune.expressions.formulas import Formula
from remote_tune.expressions.nodes import Node
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.passes import inlining
from remote_tune.workloads.attention import Attention

Shape = tuple[int, ...]


def share_heads(graph: Graph) -> Graph:
    tuned = (x for x in graph.layers if isinstance(x, TunedLayer))
    return graph.replacing(
        {x: _in_place(graph, x) for x in tuned if isinstance(x.workload, Attention)}
    )


def _in_place(graph: Graph, layer: TunedLayer) -> list[Layer]:
    query, key, value = (layer.operands[name] for name in ("query", "key", "value"))
    (keys, factor), (values, other) = (_source(graph, x) for x in (key, value))
    group = _group(keys, values) if query.rank > 2 and other == 1 else 1
    if group == 1 and (factor == 1 or query.shape[-2] >= key.shape[-2]):
        return [layer]
    assert layer.formula and layer.sums

    def apart(shape: Shape) -> Shape:
        """A token's heads of one group are rows. A prompt's are an axis that keys do not have."""
        *batch, heads, rows, width = shape
        if is_token and shape not in (key.shape, value.shape):
            return (*batch, heads // group, group, width)
        return (*batch, heads // group, *([] if is_token else [group]), rows, width)

    def operand(x: Value, formula: Formula) -> Compute:
        if group == 1:
            return Compute((), x.reshaped(x.shape), formula)
        if not is_token or x is query:
            shape = apart(x.shape)
            return Compute((), x.reshaped(shape), inlining.reshaped(formula, shape))
        firsts = Formula.of(
            apart(x.shape), lambda *i: formula.at((*i[:-3], i[-3] * group, *i[-2:]))
        )
        counts = (*firsts.shape[:-2], *x.extents[-2:])
        return Compute((), Value(x.name, firsts.shape, x.dtype).with_counts(counts), firsts)

    is_token = query.shape[-2] == 1 < key.shape[-2]
    scaled = Formula.of(query.shape, lambda *i: query.at(*i) * factor)
    values = values if other == 1 else Formula.of(value.shape, value.at)
    views = [operand(*pair) for pair in ((query, scaled), (key, keys), (value, values))]
    workload = Attention(views[0].output.shape, views[1].output.shape, views[2].output.shape)
    sums, output = (
        layer.sums.reshaped(workload.scores_shape),
        layer.output.reshaped(workload.output_shape),
    )
    formula = inlining.inlined(
        layer.formula, {layer.sums: inlining.reshaping(layer.sums, sums).formula}
    )
    new = dataclasses.replace(
        layer,
        output=output,
        workload=workload,
        operands=dict(zip(("query", "key", "value"), (x.output for x in views), strict=True)),
        formula=inlining.reshaped(formula, sums.shape),
        sums=sums,
    )
    return [*views, new, inlining.reshaping(layer.output, output)]


def _source(graph: Graph, x: Value) -> tuple[Formula, float]:
    """A tensor as elements of an earlier one, times a number."""
    formula, factor = Formula.of(x.shape, x.at), 1.0
    while isinstance(writer := graph.writers.get(source := formula.body.value), Compute):
        own, number = writer.formula, 1.0
        if own.body.op == "mul" and (numbers := [n for n in own.body.args if n.op == "const"]):
            (rest,), number = (n for n in own.body.args if n.op != "const"), numbers[0].value
            own = own.with_body(rest)
        if not inlining.is_rearrangement(own):
            break
        formula, factor = inlining.inlined(formula, {source: own}), factor * number
    return formula, factor


def _group(*formulas: Formula) -> int:
    """How many neighbouring heads are the same, in all of them."""

    def is_repeated(formula: Formula, group: int) -> bool:
        *batch, heads, keys, width = formula.shape
        apart = inlining.reshaped(formula, (*batch, heads // group, group, keys, width))
        return isinstance(axis := apart.axes[-3], Node) and axis not in apart.body.variables

    heads = formulas[0].shape[-3]
    groups = (n for n in range(heads, 1, -1) if math.gcd(heads, n) == n)
    return next((n for n in groups if all(is_repeated(x, n) for x in formulas)), 1)
