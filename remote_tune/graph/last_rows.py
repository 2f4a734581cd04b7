"""An output of which only the last token is wanted. Layers that work row by row skip the others."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Formula, upper
from remote_tune.expressions.nodes import Expr, Node, constant
from remote_tune.graph.building import GraphBuilder, at_least
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.operators.shapes import replaced
from remote_tune.workloads.blocks import BlockMatmul
from remote_tune.workloads.matmul import Matmul

WHOLE = -1  # in place of an axis: more than its last row is needed


def last_row(g: GraphBuilder, x: Value, needed: Iterable[Value]) -> Value:
    """Add `x[..., -1:, :]`. The tensors in `needed` are wanted whole."""
    axes, layers = dict.fromkeys(needed, WHOLE) | {x: x.rank - 2}, list[Layer]()
    for layer in reversed(g.operations):
        if axes.keys().isdisjoint(layer.outputs):
            continue
        own = dict(_row_axes(layer, axes.get(layer.outputs[0], WHOLE)))
        # With one row, an inner product would pack floats otherwise than its twins in other layers,
        # and the entry points could not share all their weights.
        is_float = isinstance(layer, TunedLayer) and isinstance(layer.workload, Matmul)
        own = {} if is_float and any(isinstance(x, TunedLayer) for x in layers) else own
        layers += [layer] if own else []
        for source in layer.inputs:
            axis = own.get(source, WHOLE)
            axes[source] = axis if axes.get(source, axis) == axis else WHOLE
    rows: dict[Value, Value] = {}
    for layer in reversed(layers):
        g.origin, (output,) = layer.origins[-1], layer.outputs
        if isinstance(layer, Compute):
            rows[output] = _of_formula(g, layer.formula, output, axes[output], rows)
        elif isinstance(layer, TunedLayer):
            a = layer.operands["a"]
            a = rows.get(a) or _of_formula(g, Formula.of(a.shape, a.at), a, axes[output], {})
            rows[output] = g.value(replaced(output.shape, axes[output], 1), output.dtype)
            workload = replace(layer.workload, a=upper(a.shape))  # type: ignore[call-arg]
            g.operations.append(
                TunedLayer(layer.origins, rows[output], workload, {**layer.operands, "a": a})
            )
    return rows.get(x) or _of_formula(g, Formula.of(x.shape, x.at), x, x.rank - 2, {})


def _row_axes(layer: Layer, axis: int) -> Iterator[tuple[Value, int]]:
    """Yield the inputs whose last row gives the output's, each with its own axis."""
    if axis == WHOLE:
        return
    if isinstance(layer, TunedLayer) and isinstance(
        product := layer.workload, Matmul | BlockMatmul
    ):
        if len(product.b) == 2 and axis < len(product.a) - 1:
            yield layer.operands["a"], axis
    elif isinstance(layer, Compute) and isinstance(row := layer.formula.axes[axis], Node):
        reads = rewriting.reads(layer.formula.body)
        for source in layer.inputs:
            uses = {
                (n, x)
                for y in reads
                if y.value is source
                for n, x in enumerate(y.args)
                if row in x.variables
            }
            if len(uses) == 1 and (use := uses.pop())[1] is row:
                is_all = all(y.args[use[0]] is row for y in reads if y.value is source)
                if is_all and source.shape[use[0]] == layer.output.shape[axis]:
                    yield source, use[0]


def _of_formula(
    g: GraphBuilder, formula: Formula, output: Value, axis: int, rows: dict[Value, Value]
) -> Value:
    def rule(node: Node) -> Expr:
        return rows[node.value].at(*node.args) if node.op == "read" and node.value in rows else node

    last = at_least(output.shape[axis], 1, "it has no token") - 1
    own = formula.with_body(rewriting.rewrite(formula.body, rule))
    return g.compute(
        replaced(output.shape, axis, 1),
        lambda *i: constant(own.at(replaced(i, axis, getattr(last, "node", last))), output.dtype),
        output.dtype,
    )
