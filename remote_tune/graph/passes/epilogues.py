"""The element-wise formula after a tuned layer is applied to its accumulators, in registers."""

import dataclasses

from remote_tune.expressions import rewriting
from remote_tune.expressions.costs import weight
from remote_tune.expressions.formulas import Formula
from remote_tune.expressions.nodes import Node
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.passes import inlining
from remote_tune.workloads.base import Operator

MAX_OPERATIONS = 128  # it is written out once for each register of a tile


def fuse_epilogues(graph: Graph) -> Graph:
    new: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if not isinstance(layer, TunedLayer) or not isinstance(layer.workload, Operator):
            continue
        reader, sums = graph.only_reader(layer.output), layer.output
        if layer.formula or reader in new or not isinstance(reader, Compute):
            continue
        if not _suits(reader.formula, sums) or _fills_more(reader.output, sums):
            continue
        formula = inlining.reshaped(reader.formula, sums.shape)
        own = sums.at(*formula.axes)
        body = rewriting.replace(formula.body, dict.fromkeys(inlining.reads_of(formula, sums), own))
        formula, output = formula.with_body(body), reader.output
        if output.shape != sums.shape:
            output = output.reshaped(sums.shape)
        workload = _named_parts(layer.workload, formula, own)
        origins = inlining.joined(layer.origins, reader.origins)
        # It runs where its epilogue stood, by when all that the epilogue reads is ready.
        new[layer] = []
        new[reader] = [TunedLayer(origins, output, workload, layer.operands, formula, sums)]
        if output is not reader.output:
            new[reader].append(inlining.reshaping(reader.output, output))
    return graph.replacing(new)


def _suits(formula: Formula, sums: Value) -> bool:
    parts = list(rewriting.walk(formula.body))
    return (
        inlining.follows(formula, sums)
        and not formula.reductions
        and not _is_a_branch(formula.body)
        and not inlining.is_rearrangement(formula)
        and not inlining.is_index(formula, sums)
        and sum(map(weight, parts)) <= MAX_OPERATIONS
    )


def _is_a_branch(body: Node) -> bool:
    """Whether a scalar chooses the whole tensor. The layer can then be skipped, if it is apart."""
    return (
        body.op == "select" and not body.args[0].variables and bool(rewriting.reads(body.args[0]))
    )


def _fills_more(output: Value, sums: Value) -> bool:
    """Whether the layer would have to go on to a bound, where it can now stop at a count."""
    pairs = zip(output.reshaped(sums.shape).extents, sums.extents, strict=True)
    return any(isinstance(own, Node) and not isinstance(more, Node) for more, own in pairs)


def _named_parts(workload: Operator, formula: Formula, node: Node) -> Operator:
    """Move into the workload as much of the epilogue as it has options for, to be tuned with it."""
    if workload.dtype == "int8":
        return workload
    parts = list(rewriting.walk(formula.body))

    def after(node: Node, op: str) -> tuple[Node, Node] | None:
        users = [x for x in parts if node in x.args]
        if len(users) != 1 or users[0].op != op:
            return None
        return users[0], users[0].args[users[0].args[0] is node]

    if (found := after(node, "add")) and _is_residual(formula, found[1]):
        workload, node = dataclasses.replace(workload, residual=True), found[0]
    for op, limit, name in (("max", 0, "relu"), ("min", 6, "relu6")):
        if not (found := after(node, op)) or (found[1].op, found[1].value) != ("const", limit):
            break
        workload, node = dataclasses.replace(workload, activation=name), found[0]
    return workload


def _is_residual(formula: Formula, node: Node) -> bool:
    return node.op == "read" and node.value.data is None and inlining.is_in_step(formula, node)
