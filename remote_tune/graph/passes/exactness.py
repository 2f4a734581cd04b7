"""Marks the arithmetic whose last bit a user can see, so that no later pass or driver changes it.

A `div` may be folded into weights or become a product, a `sqrt` is as the driver gives it, and
neighbouring operations may be fused. `exact_div` and `exact_sqrt` are correctly rounded, and
nothing is fused across a `fence`. The pass comes first, while each formula is one operator.
"""

import dataclasses
import math
from collections import defaultdict
from enum import IntEnum

from remote_tune.expressions import rewriting
from remote_tune.expressions.functions import ELEMENTARY, is_float
from remote_tune.expressions.nodes import COMPARISONS, Expr, Node, apply, constant
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.workloads.blocks import BlockMatmul
from remote_tune.workloads.cached_attention import CachedAttention

ROUNDINGS = ("rint", "round", "floor", "ceil", "trunc")
ARITHMETIC = ("add", "sub", "mul", "div")
MOVES = ("read", "select", "min", "max", "neg", "abs", "cast")
APPROXIMATE = frozenset(ELEMENTARY) - {*ROUNDINGS, "fmod"}


class Reach(IntEnum):
    """How far a number's last bit carries."""

    LOST = 0  # in a sum with ordinary weights, whose own rounding differs among runtimes
    OUTPUT = 1  # through more arithmetic
    SHOWN = 2  # the number is itself an output, or is quantised
    STEP = 3  # a rounding, a cast or a comparison can turn it into a whole step


def mark_exact(graph: Graph) -> Graph:
    reaches = _reaches(graph)
    noisy: set[Value] = set()  # no two runtimes agree on their last bits
    layers: list[Layer] = []
    for layer in graph.layers:
        if isinstance(layer, Compute) and not _quantizes(layer):
            layer = _marked(layer, reaches[layer.output], noisy)
        elif _blurs(layer) or not noisy.isdisjoint(layer.inputs):
            noisy.update(x for x in layer.outputs if is_float(x.dtype))
        layers.append(layer)
    return graph.with_layers(layers)


def _blurs(layer: Layer) -> bool:
    if not isinstance(layer, TunedLayer) or not is_float(layer.output.dtype):
        return False
    if isinstance(layer.workload, BlockMatmul | CachedAttention):
        return True
    weights = layer.operands.get("weight", layer.operands.get("b"))
    return weights is not None and weights.data is not None and not layer.has_integer_weights


def _quantizes(layer: Compute) -> bool:
    """Whether a layer rounds to integers. Its scales are then folded, as the runtimes fold them."""
    parts = rewriting.walk(layer.formula.body)
    return "int" in layer.output.dtype and any(x.op in ("rint", "round") for x in parts)


def _reaches(graph: Graph) -> dict[Value, Reach]:
    reaches = defaultdict(lambda: Reach.LOST, dict.fromkeys(graph.outputs, Reach.SHOWN))
    for layer in reversed(graph.layers):
        if isinstance(layer, Compute) and not _quantizes(layer):
            inside = _inside(layer.formula.body, reaches[layer.output])
            found = [(node.value, reach) for node, reach in inside.items() if node.op == "read"]
        elif isinstance(layer, TunedLayer):
            reach = Reach.LOST if _blurs(layer) else _through_arithmetic(reaches[layer.output])
            found = [(value, reach) for value in layer.inputs]
        else:  # procedures sort and compare
            reach = Reach.SHOWN if isinstance(layer, Compute) else Reach.STEP
            found = [(value, reach) for value in layer.inputs]
        for value, reach in found:
            if is_float(value.dtype):
                reaches[value] = max(reaches[value], reach)
    return reaches


def _through_arithmetic(reach: Reach) -> Reach:
    return Reach.OUTPUT if reach is Reach.SHOWN else reach


def _inside(body: Node, reach: Reach) -> dict[Node, Reach]:
    reaches, parts = defaultdict(lambda: Reach.LOST, {body: reach}), list(rewriting.walk(body))
    bends = {node.args[0] for node in parts if _is_bend(node)}
    for node in reversed(parts):
        if _is_step(node) and node not in bends:
            passed = Reach.STEP
        elif not is_float(node.dtype):
            passed = Reach.LOST
        elif node.op in MOVES or (node.op == "reduce" and node.value in MOVES):
            passed = reaches[node]
        else:
            passed = _through_arithmetic(reaches[node])
        for arg in node.args:
            reaches[arg] = max(reaches[arg], passed)
    return reaches


def _is_step(node: Node) -> bool:
    if node.op in COMPARISONS:  # but for the tests for NaN and infinity
        a, b = node.args
        return a is not b and not any(x.op == "const" and math.isinf(x.value) for x in (a, b))
    if node.op == "cast":
        return node.dtype not in ("float32", "float64")
    return node.op in (*ROUNDINGS, "fmod", "bitcast")


def _is_bend(node: Node) -> bool:
    """Whether a select tests the sign but both its sides meet at 0, as LeakyRelu's do."""
    if node.op != "select" or node.args[1].op == "const":
        return False
    test, _, x = node.args
    return test.op == "lt" and test.args == (x, constant(0, x.dtype))


def _marked(layer: Compute, reach: Reach, noisy_values: set[Value]) -> Compute:
    body = layer.formula.body
    reaches, noisy, new = _inside(body, reach), set[Node](), dict[Node, Expr]()
    for node in rewriting.walk(body):
        args, own = [new[arg] for arg in node.args], reaches[node]
        is_noisy = node.value in noisy_values if node.op == "read" else noisy & set(node.args)
        is_decisive = own is Reach.STEP and not is_noisy
        if not is_float(node.dtype):
            new[node] = rewriting.rebuilt(node, args)
            continue
        if is_decisive and node.op in ARITHMETIC:
            args = [apply("fence", x) if x.op in ("read", *ARITHMETIC) else x for x in args]
        is_shown = own >= (Reach.SHOWN if is_noisy else Reach.OUTPUT)
        if node.op == "div" and is_shown and _may_be_inexact(node.args[1]):
            new[node] = apply("exact_div", *args)
        elif node.op == "sqrt" and is_decisive:
            new[node] = apply("exact_sqrt", *args)
        else:
            new[node] = rewriting.rebuilt(node, args)
            is_noisy = is_noisy or node.op in APPROXIMATE
        if is_noisy:
            noisy.add(node)
    if body in noisy:
        noisy_values.add(layer.output)
    return dataclasses.replace(layer, formula=layer.formula.with_body(new[body]))


def _may_be_inexact(divisor: Node) -> bool:
    """Whether rounding shows: not for a power of two, nor for sigmoid's and softmax's `exp`."""
    if divisor.op == "const":
        return abs(math.frexp(divisor.value)[0]) != 0.5
    return not any(node.op == "exp" for node in rewriting.walk(divisor))
