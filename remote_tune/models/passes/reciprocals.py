"""Dividing a whole row by one number becomes multiplying by its reciprocal, which is far faster."""

import dataclasses

from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Formula
from remote_tune.expressions.functions import is_float
from remote_tune.expressions.nodes import Expr, Node, constant
from remote_tune.models.graph import Graph
from remote_tune.models.operations import Procedure

# The last bit of a quotient can move any of these a whole step.
STEPS = ("rint", "round", "floor", "ceil", "trunc", "eq", "ne", "fmod", "requantize")
SAFE_DIVISORS = (1e-30, 1e30)


def share_reciprocals(graph: Graph) -> Graph:
    return graph.with_layers(
        layer
        if isinstance(layer, Procedure) or not layer.formula
        else dataclasses.replace(layer, formula=_multiplying(layer.formula))
        for layer in graph.layers
    )


def _multiplying(formula: Formula) -> Formula:
    parts = list(rewriting.walk(formula.body))
    is_stepped = any(x.op in STEPS or (x.op == "cast" and not is_float(x.dtype)) for x in parts)
    if is_stepped or not any(node.op == "div" for node in parts):
        return formula

    def rule(node: Node) -> Expr:
        if node.op != "div" or node.dtype != "float32":
            return node
        x, divisor = node.args
        if divisor.op == "const" and SAFE_DIVISORS[0] < abs(divisor.value) < SAFE_DIVISORS[1]:
            return x * constant(1 / divisor.value, node.dtype)
        is_shared = divisor.op == "sqrt" and divisor.variables < x.variables and formula.reductions
        return x * (1 / divisor) if is_shared else node

    return formula.with_body(rewriting.rewrite(formula.body, rule))
