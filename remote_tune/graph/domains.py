"""The values that each input of a model may take, worked out from what reads it.

Intervals are carried through the graph's formulas. An input is widened until it could break an
assertion (an index, a length, a divisor), overflow, shift too far, or stop being a mask.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import upper
from remote_tune.expressions.nodes import COMPARISONS, INDEX, Node
from remote_tune.graph.imported import Imported
from remote_tune.graph.layers import Layer
from remote_tune.graph.operations import Compute, Value

Interval = tuple[float, float]  # both ends included; exact for integers

# Where widening starts. The first that breaks the fewest rules is taken.
STARTS = ((0, 1), (1, 2), (1, 1), (0, 0))
# Inputs widen alternately, so that the first of a sum does not take all the room.
TOPS = tuple((1 << bits) - 1 for bits in (4, 8, 12, 16, 24, 32, 48, 64))
# Their formulas have intermediate values that intervals overestimate.
DIVISIONS = {"Div", "Mod", "DIV", "FLOOR_DIV", "FLOOR_MOD"}
POWERS = {"Pow", "POW"}
MOST_IN_A_POWER = 6
QUANTIZERS = {"QuantizeLinear", "QUANTIZE"}
CASTS = {"Cast", "CastLike", "CAST"}
# The least and greatest results of these come from the ends of their operands' intervals.
MONOTONIC: dict[str, Callable[[float, float], float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "shl": lambda a, b: a * 2 ** min(max(b, 0), 64),
}


@dataclass(frozen=True)
class Domain:
    low: int
    high: int
    start: tuple[int, int]  # a few small values within it
    is_mirrored: bool = False  # whether the negative of each value is valid too, as for a divisor


def domains(imported: Imported) -> dict[str, Domain]:
    """Guess the valid range of each integer input. A run may still reject a value in it."""
    inputs = {name: x for name, x in imported.inputs.items() if np.dtype(x.dtype).kind in "iu"}
    signals = inputs.keys() & {*imported.scales, *imported.frames}
    scaled = {name: _limits(inputs[name].dtype) for name in signals}
    masks = _ancestors(imported, imported.graph.full_masks)
    scaled |= {name: (1, 1) for name, x in inputs.items() if x in masks}
    free = [x for name, x in inputs.items() if name not in scaled]
    rules = _Rules(imported, free)
    spans = dict.fromkeys(free, STARTS[0])
    for x in free:
        spans[x] = min(STARTS, key=lambda start: len(rules.broken({**spans, x: start})))
    # What even these break is beyond intervals, and says nothing of wider ones.
    starts, anyway = dict(spans), rules.broken(spans)

    def holds(x: Value, low: int, high: int) -> bool:
        return rules.broken({**spans, x: (low, high)}) <= anyway

    for sign in (1, -1):
        growing = list(free)
        for top in TOPS:
            for x in list(growing):
                (low, high), (least, most) = spans[x], _limits(x.dtype)
                good, bad = (high, min(top, most)) if sign > 0 else (low, max(-top - 1, least))
                trial = goal = bad
                while good != goal and trial != good:
                    if holds(x, min(low, trial), max(high, trial)):
                        good = trial
                    else:
                        bad = trial
                    trial = good + sign * (abs(bad - good) // 2)
                spans[x] = min(low, good), max(high, good)
                if good != goal:
                    growing.remove(x)

    found = {name: Domain(*span, span) for name, span in scaled.items()}
    for name, x in inputs.items():
        if x in spans:
            low, high = spans[x]
            is_mirrored = low > 0 and x.dtype.startswith("int") and holds(x, -high, -low)
            found[name] = Domain(low, high, starts[x], is_mirrored)
    return found


def _ancestors(imported: Imported, values: Sequence[Value]) -> set[Value]:
    found = set(values)
    for layer in reversed(imported.graph.operations) if values else ():
        found.update(() if found.isdisjoint(layer.outputs) else layer.inputs)
    return found


def calibrated(imported: Imported) -> dict[str, Interval]:
    """Return the range of each float input that is quantised as it enters."""
    ranges = {}
    for step in imported.steps:
        if step.origin.operator in QUANTIZERS and step.inputs[0] in imported.inputs:
            (name, *_), (result,) = step.inputs, step.outputs
            if result in imported.scales and "float" in imported.inputs[name].dtype:
                scale, zero = imported.scales[result]
                low, high = _limits(imported.tensors[result].dtype)
                ranges[name] = (low - zero) * scale, (high - zero) * scale
    return ranges


def _limits(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def _anything(dtype: str) -> Interval:
    if dtype == "bool":
        return 0, 1
    return (-math.inf, math.inf) if dtype == INDEX or dtype.startswith("float") else _limits(dtype)


class _Rules:
    def __init__(self, imported: Imported, inputs: list[Value]) -> None:
        self._flags = _assertion_flags(imported)
        self._constants: dict[Value, Interval] = {}
        self._operations: list[Layer] = []  # those that the inputs' integers reach
        reached = set(inputs)
        for operation in imported.graph.operations if inputs else ():
            if not reached.isdisjoint(operation.inputs):
                self._operations.append(operation)
                body = operation.formula.body if isinstance(operation, Compute) else None
                is_copy = body is not None and body.op in ("read", "cast")
                is_copy = is_copy and len(operation.inputs) == 1  # and so no row of a table
                reached.update(x for x in operation.outputs if is_copy or "float" not in x.dtype)

    def broken(self, inputs: Mapping[Value, Interval]) -> set[object]:
        """Return the places at which inputs within these intervals may break a rule."""
        spans, broken = dict(inputs), set[object]()
        for operation in self._operations:
            kind = operation.origins[0].operator
            read = [x for x in operation.inputs if x in spans and _is_wide(x.dtype)]
            if kind in POWERS:
                small = (0, MOST_IN_A_POWER)
                broken.update((operation, x) for x in read if not _within(spans[x], small))
            if not isinstance(operation, Compute):
                # At worst it sums all of a tensor, and a matrix product multiplies first.
                factors = 1 if len(operation.outputs) > 1 else min(len(read), 2)
                for x in read:
                    most = max(map(abs, spans[x])) ** factors * math.prod(upper(x.shape))
                    if most > _limits(x.dtype)[1]:
                        broken.add((operation, x))
                continue
            known: dict[Node, Interval] = {}
            for node in rewriting.walk(body := operation.formula.body):
                span = self._interval(node, [known[x] for x in node.args], spans)
                fits = _within(span, _anything(node.dtype))
                if _is_misuse(node, known, fits, kind):
                    broken.add(node)
                known[node] = span if fits else _anything(node.dtype)
            if operation.output not in self._flags:
                spans[operation.output] = known[body]
            elif known[body] != (0, 0):
                broken.add(operation)
        return broken

    def _interval(
        self, node: Node, args: list[Interval], spans: Mapping[Value, Interval]
    ) -> Interval:
        if node.op == "read":
            return spans.get(node.value) or self._stored(node.value)
        if node.dtype == INDEX and not node.variables and not rewriting.reads(node):
            return node.low, node.high
        if node.op == "const":
            return node.value, node.value
        if node.op == "reduce" and node.value == "add":
            terms = math.prod(index.high + 1 for index in node.args[1:])
            return args[0][0] * terms, args[0][1] * terms
        if node.op == "reduce" and node.value == "mul":
            terms = min(math.prod(index.high + 1 for index in node.args[1:]), 64)
            most = min(max(map(abs, args[0])), 1 << 15) ** terms
            return (-most if args[0][0] < 0 else 0), most
        if node.op in ("reduce", "cast", "fence"):
            return args[0]
        if node.op == "select":
            sides = [args[2 - int(truth)] for truth in args[0]]
            return min(side[0] for side in sides), max(side[1] for side in sides)
        if node.op in COMPARISONS:
            return _compared(node.op, *args)
        ends = list(_ends(node, args)) if node.dtype != INDEX and "float" not in node.dtype else []
        return (min(ends), max(ends)) if ends else _anything(node.dtype)

    def _stored(self, x: Value) -> Interval:
        if x in self._flags:
            return 0, 0
        if x.data is None or not x.data.size or "float" in x.dtype:
            return _anything(x.dtype)
        if x not in self._constants:
            self._constants[x] = int(x.data.min()), int(x.data.max())
        return self._constants[x]


def _ends(node: Node, args: list[Interval]) -> Iterator[float]:
    """Yield values that include an integer node's least and greatest; none if they are unknown."""
    op = node.op
    if node.dtype == "bool":
        op = {"and": "min", "or": "max"}.get(op, op)
    if op == "not" and node.dtype == "bool":
        yield from (1 - x for x in args[0])
    elif op == "neg":
        yield from (-x for x in args[0])
    elif op == "abs":
        yield from (0, *map(abs, args[0]))
    elif op in ("div", "shr"):
        may_flip = op == "div" and args[1][0] < 0
        yield from (0, *args[0], *(-x for x in args[0] if may_flip))
    elif op in MONOTONIC:
        yield from itertools.starmap(MONOTONIC[op], itertools.product(*args))


def _compared(op: str, a: Interval, b: Interval) -> Interval:
    if op == "lt":
        return a[1] < b[0], a[0] < b[1]
    if op == "le":
        return a[1] <= b[0], a[0] <= b[1]
    must, may = a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]
    return (must, may) if op == "eq" else (not may, not must)


def _is_misuse(node: Node, known: Mapping[Node, Interval], fits: bool, kind: str) -> bool:
    if node.op == "sub" and known[node.args[0]] == (1, 1):  # as attention turns a mask into a bias
        return not _within(known[node.args[1]], (0, 1))
    if node.op in ("shl", "shr") and node.dtype != INDEX:
        bits = 8 * np.dtype(node.dtype).itemsize
        return not _within(known[node.args[1]], (0, bits - 1))
    if node.op == "cast":  # past this, not every integer is a float
        is_rounded = kind in CASTS and "float" in node.dtype and _is_wide(node.args[0].dtype)
        most = 2 << np.finfo(node.dtype).nmant if is_rounded else math.inf
        return not _within(known[node.args[0]], (-most, most))
    return not fits and _is_wide(node.dtype) and kind not in DIVISIONS


def _is_wide(dtype: str) -> bool:
    return dtype != INDEX and np.dtype(dtype).kind in "iu" and np.dtype(dtype).itemsize > 1


def _within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _assertion_flags(imported: Imported) -> set[Value]:
    """Find the scalars that make up a run's status. Each is 0 while its assertion holds."""
    flags, named = {imported.graph.failed} - {None}, set(imported.tensors.values())
    for operation in reversed(imported.graph.operations):
        if not flags.isdisjoint(operation.outputs):
            read = (x for x in operation.inputs if x not in named and x.data is None)
            flags.update(x for x in read if (x.shape, x.dtype) == ((), "int32"))
    return {x for x in flags if x}
