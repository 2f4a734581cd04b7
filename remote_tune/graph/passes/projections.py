"""Attention's queries, keys and values, if they come from one tensor, become one product."""

import dataclasses
import itertools
from collections import defaultdict

import numpy as np

from remote_tune.expressions.formulas import Formula
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.passes import inlining
from remote_tune.spilling import spilled
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.matmul import Matmul

ALIGNMENT = 8  # columns, so that each part starts on a whole vector


def join_projections(graph: Graph) -> Graph:
    siblings = defaultdict(list)
    for layer in graph.layers:
        if isinstance(layer, TunedLayer) and _is_projection(graph, layer):
            product = layer.workload
            assert isinstance(product, Matmul)
            form = dataclasses.replace(product, b=(product.depth, product.depth))
            siblings[layer.operands["a"], form, layer.output.extents[:-1]].append(layer)
    new: dict[Layer, list[Layer]] = {}
    for first, *others in siblings.values():
        if others:
            new |= {layer: [] for layer in others}
            new[first] = _joined([first, *others])
    return graph.replacing(new)


def _is_projection(graph: Graph, layer: TunedLayer) -> bool:
    """Only attention reads its part of a wider tensor at no cost."""
    product = layer.workload
    if not isinstance(product, Matmul) or layer.formula or len(product.b) != 2:
        return False
    weights = [x for name, x in layer.operands.items() if name != "a"]
    if product.dtype != "float32" or any(x.data is None or x.counts for x in weights):
        return False
    return product.logical_b[-1] % ALIGNMENT == 0 and _only_attends(graph, layer.output)


def _only_attends(graph: Graph, value: Value) -> bool:
    def is_free(reader: Layer) -> bool:
        if isinstance(reader, Compute):
            return bool(reader.formula.as_view()) and _only_attends(graph, reader.output)
        return isinstance(getattr(reader, "workload", None), Attention)

    return value not in graph.shown and all(map(is_free, graph.readers[value]))


def _joined(layers: list[TunedLayer]) -> list[Layer]:
    first, widths = layers[0], tuple(layer.output.shape[-1] for layer in layers)
    assert isinstance(first.workload, Matmul)
    operands = dict(first.operands)
    for name in operands.keys() - {"a"}:
        axis = 0 if name == "b" and name in first.workload.transpose else -1
        parts = [layer.operands[name] for layer in layers]
        data = spilled(np.concatenate([np.asarray(x.data) for x in parts], axis))
        operands[name] = Value("+".join(x.name for x in parts), data.shape, parts[0].dtype, data)
    workload = dataclasses.replace(first.workload, b=operands["b"].shape)
    whole = Value(f"{first.output.name}+", workload.output_shape, first.output.dtype)
    whole = whole.with_counts([*first.output.extents[:-1], sum(widths)])
    origins = inlining.joined(*(layer.origins for layer in layers))
    views: list[Layer] = []
    for layer, start in zip(layers, itertools.accumulate([0, *widths]), strict=False):
        part = Formula.of(layer.output.shape, lambda *i, n=start: whole.at(*i[:-1], i[-1] + n))
        views.append(Compute((), layer.output, part))
    return [TunedLayer(origins, whole, workload, operands, joined_columns=widths), *views]
