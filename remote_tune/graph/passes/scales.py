"""Whatever scales or shifts a tuned layer's channels goes into its weights and its bias."""

import dataclasses

import numpy as np

from remote_tune.expressions import rewriting
from remote_tune.expressions.arrays import Array, evaluate
from remote_tune.expressions.formulas import Formula
from remote_tune.expressions.nodes import Node
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.passes.inlining import follows, joined, reads_of, reshaped, reshaping
from remote_tune.spilling import spilled
from remote_tune.workloads.base import Operator


def fold_scales(graph: Graph) -> Graph:
    new: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if isinstance(layer, TunedLayer) and layer.is_bare:
            _Folding(layer).follow(graph, new)
    return graph.replacing(new)


class ChannelScales:
    """A scale and then a shift for each channel, gathered from formulas."""

    def __init__(self, channels: int, may_scale: bool) -> None:
        self.scale, self.bias, self._may_scale = np.ones(channels), np.zeros(channels), may_scale

    def peel(self, formula: Formula, node: Node) -> Node:
        """Absorb what only scales and shifts the accumulators, and return its outermost node."""
        parts = list(rewriting.walk(formula.body))
        while len(users := [x for x in parts if node in x.args]) == 1:
            (user,), others = users, [x for x in users[0].args if x is not node]
            if user.op not in ("add", "sub", "mul", "div") or len(others) != 1:
                break
            values = _by_channel(formula, others[0])
            is_reversed = user.op in ("sub", "div") and user.args[0] is not node
            if values is None or is_reversed or not self._absorb(user.op, values):
                break
            node = user
        return node

    def _absorb(self, op: str, values: Array) -> bool:
        with np.errstate(all="ignore"):
            values = {"sub": np.negative, "div": np.reciprocal}.get(op, np.positive)(values)
        if not np.isfinite(values).all() or (op in ("mul", "div") and not self._may_scale):
            return False
        if op in ("add", "sub"):
            self.bias = self.bias + values
        else:
            self.scale, self.bias = self.scale * values, self.bias * values
        return True


class _Folding(ChannelScales):
    def __init__(self, layer: TunedLayer) -> None:
        assert isinstance(layer.workload, Operator)
        self._layer, self._workload = layer, layer.workload
        self._name = layer.workload.operands[1].name
        self._weights = layer.operands[self._name].data
        may_scale = self._weights is not None and not layer.has_integer_weights
        super().__init__(layer.output.shape[-1], may_scale)

    def follow(self, graph: Graph, new: dict[Layer, list[Layer]]) -> None:
        layer, value, origins = self._layer, self._layer.output, list(self._layer.origins)
        output = value.reshaped(value.shape)
        while isinstance(reader := graph.only_reader(value), Compute) and reader not in new:
            if reader.formula.reductions or not follows(reader.formula, value):
                break
            formula = reshaped(reader.formula, output.shape)
            if len(reads := reads_of(formula, value)) != 1:
                break
            if (last := self.peel(formula, reads[0])) is formula.body:
                new[reader], value = [reshaping(reader.output, output)], reader.output
                origins += reader.origins
                continue
            if last is not reads[0]:
                rest = rewriting.replace(formula.body, {last: output.at(*formula.axes)})
                formula = reshaped(formula.with_body(rest), reader.output.shape)
                new[reader] = [dataclasses.replace(reader, formula=formula)]
            break
        folded = dataclasses.replace(self._folded(), output=output, origins=joined(origins))
        is_changed = value is not layer.output or self.bias.any() or (self.scale != 1).any()
        new[layer] = [folded if is_changed else layer]
        if is_changed and layer.output is value and reader not in new:
            new[layer].append(reshaping(value, output))

    def _folded(self) -> TunedLayer:
        operands, dtype = dict(self._layer.operands), self._workload.dtype
        if self._weights is not None and (self.scale != 1).any():
            scale = self.scale.astype(np.promote_types(dtype, "float32"))
            scaled = spilled((self._weights * scale).astype(dtype, copy=False))
            operands[self._name] = dataclasses.replace(operands[self._name], data=scaled)
        if self.bias.any():
            bias = self.bias.astype(dtype)
            operands["bias"] = Value(f"{self._layer.output.name}.bias", bias.shape, dtype, bias)
        workload = dataclasses.replace(self._workload, bias="bias" in operands)
        return dataclasses.replace(self._layer, workload=workload, operands=operands)


def _by_channel(formula: Formula, node: Node) -> Array | None:
    """Evaluate a constant at each place on the last axis, if it varies along no other."""
    is_constant = all(source.data is not None for source in rewriting.sources(node))
    if not is_constant or not node.variables <= {formula.axes[-1]}:
        return None
    row = Formula((*[1] * (len(formula.shape) - 1), formula.shape[-1]), node)
    return evaluate(row, lambda source: source.data).reshape(-1).astype(np.float64)
