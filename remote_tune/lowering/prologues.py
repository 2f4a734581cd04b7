"""On a GPU, a product that rounds its rows works out a norm before it too, and saves a launch."""

import math

from remote_tune.expressions.formulas import Formula
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.model import Model
from remote_tune.graph.operations import Compute, Value
from remote_tune.schedules.staged_reductions import MAX_SHARED_TERMS, MIN_SHARED_TERMS
from remote_tune.workloads.blocks import BlockMatmul

MOST_REDUCTIONS = 2  # a mean and a variance


def prologues(model: Model) -> dict[Layer, Compute]:
    """Find the norm of each such product. Nothing else reads it."""
    graph, found = Graph(model.layers, model.ends.results), dict[Layer, Compute]()
    for layer in graph.layers:
        if not isinstance(layer, Compute) or layer.output in graph.shown:
            continue
        readers = graph.readers[layer.output]
        if all(_rounds(x, layer.output) for x in readers) and _is_by_rows(layer.formula):
            found |= dict.fromkeys(readers, layer)
    return found


def _rounds(layer: Layer, rows: Value) -> bool:
    if not isinstance(layer, TunedLayer) or not isinstance(it := layer.workload, BlockMatmul):
        return False
    is_only_operand = layer.operands["a"] is rows and layer.inputs.count(rows) == 1
    return is_only_operand and it.activations == "int8" and it.depth % it.format.block == 0


def _is_by_rows(formula: Formula) -> bool:
    """Whether the formula has reductions, each the same for a whole row and worth sharing."""
    leading = set(formula.axes[:-1])
    return 0 < len(formula.reductions) <= MOST_REDUCTIONS and all(
        x.variables <= leading
        and MIN_SHARED_TERMS <= math.prod(n.high + 1 for n in x.args[1:]) <= MAX_SHARED_TERMS
        for x in formula.reductions
    )
