"""Work that goes in steps, each of which needs the one before.

A CPU can loop inside one kernel. OpenCL gets a launch for each step, which keeps every launch
short and is its only barrier. The step's number is in a buffer, so one kernel serves them all.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.lanes import Vectoriser, lane
from remote_tune.compiler.tensor import Tensor, floor_power_of_two
from remote_tune.expressions import addressing, formulas, rewriting
from remote_tune.expressions.formulas import Formula, clamp, read, unravel
from remote_tune.expressions.nodes import INDEX, Expr, Node, cast, select, variable
from remote_tune.models.building import GraphBuilder, Unsupported
from remote_tune.models.operations import Compute, Operation, Product, Value
from remote_tune.models.operators import shapes
from remote_tune.schedules import loops
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.limits import Limits

MAX_WRITTEN_STEPS = 2  # these become ordinary operations, which are fused and tuned
MAX_STEPS = 8192  # a program has only so many launches
MIN_SHARED_STEP = 1 << 20  # operations, from which a CPU's threads are worth waking for each step
COLUMNS = 64  # of a matrix, that are stored together

StepFunction = Callable[[GraphBuilder, Sequence[Value], Sequence[Value]], Sequence[Value]]


@dataclass(frozen=True)
class Stage:
    """A part of each step. `write` takes the step's number and a place in the grid."""

    grid: tuple[int, ...]  # fastest axis first
    operations: int
    write: Callable[[KernelWriter, Expr, Sequence[Expr]], None]


def index_in(value: Expr, count: int) -> Expr:
    """A number from memory or a register, with the bounds that it is known to have."""
    return clamp(cast(value, INDEX), 0, count - 1)


def repeat(builder: ProgramBuilder, stem: str, count: int, stages: Sequence[Stage]) -> None:
    """A launch for each stage of each step."""
    if count == 1:
        for stage in stages:
            with builder.kernel(stem, "float32", stage.operations) as k:
                for indices in k.grid(*stage.grid):
                    stage.write(k, 0, indices)
        return
    first = builder.constant("step", np.zeros(1, "int32"))
    odd, even = (builder.scratch("next", 1, "int32") for _ in range(2))
    for stage in stages:
        with builder.kernel(stem, "float32", stage.operations) as k:
            for indices in k.grid(*stage.grid):
                number = k.load(first, 0, 1, "int32")
                stage.write(k, index_in(number, count), indices)
                with k.when(k.all(stage is stages[-1], *(index < 1 for index in indices))):
                    k.store(odd, 0, number + 1)
    turns = ({first.name: odd.name, odd.name: even.name}, {first.name: even.name})
    builder.launch_again(len(stages), [turns[n % 2] for n in range(count - 1)])


def scan(
    g: GraphBuilder, step: StepFunction, states: Sequence[Value], sequences: Sequence[Value]
) -> list[Value]:
    """Each state after each step. `step` takes the states and a slice of each sequence.

    It may compute anything, and multiply by matrices that do not change.
    """
    count = sequences[0].shape[0]
    if not 0 < count <= MAX_STEPS:
        raise Unsupported(f"it has {count:,} steps, and from 1 to {MAX_STEPS:,} are supported")
    if count <= MAX_WRITTEN_STEPS:
        rows = []
        for n in range(count):
            slices = [g.compute(x.shape[1:], functools.partial(x.at, n)) for x in sequences]
            states = step(g, states, slices)
            rows.append([shapes.reshape(g, state, (1, *state.shape)) for state in states])
        return [shapes.concatenate(g, column, 0) for column in zip(*rows, strict=True)]
    inner = copy.copy(g)
    inner.operations = []
    before = [g.value(x.shape, x.dtype) for x in states]
    slices = [g.value(x.shape[1:], x.dtype) for x in sequences]
    after = step(inner, before, slices)
    body = _Body(g, inner.operations, after)
    outer = [x for x in body.sources if x not in (*before, *slices, *body.kept)]

    def emit(
        builder: ProgramBuilder, limits: Limits, given: Sequence[Tensor], made: Sequence[Tensor]
    ) -> None:
        for start, history in zip(given, made, strict=False):
            loops.copy(builder, limits, start, history.viewed(start.shape))
        tensors = dict(zip([*before, *slices, *outer], [*made, *given[len(made) :]], strict=True))
        _emit_steps(builder, limits, body, tensors, made)

    results = [((count + 1, *x.shape), x.dtype) for x in states]
    histories = g.procedure(emit, [*states, *sequences, *outer], results)
    return [shapes.take(g, history, {0: slice(1, None)}) for history in histories]


class _Body:
    """One step as formulas. Only sums, and what a product reads, are kept in memory."""

    def __init__(
        self, g: GraphBuilder, operations: Sequence[Operation], results: Sequence[Value]
    ) -> None:
        self.kept: dict[Value, Formula] = {}
        self._inlined: dict[Value, Formula] = {}
        for operation in operations:
            if isinstance(operation, Product):
                self._add_product(g, operation)
                continue
            assert isinstance(operation, Compute)
            formula = self._resolved(operation.formula)
            (self.kept if formula.reductions else self._inlined)[operation.output] = formula
        self.results = [self._resolved(Formula.of(x.shape, x.at)) for x in results]

    @property
    def sources(self) -> list[Value]:
        every = (*self.kept.values(), *self.results)
        return list(dict.fromkeys(source for formula in every for source in formula.sources))

    def _resolved(self, formula: Formula) -> Formula:
        def rule(node: Node) -> Node:
            is_inlined = node.op == "read" and node.value in self._inlined
            return self._inlined[node.value].at(rewriting.coordinates(node)) if is_inlined else node

        return formula.with_body(rewriting.rewrite(formula.body, rule))

    def _add_product(self, g: GraphBuilder, product: Product) -> None:
        a, b, (depth, width) = product.a, product.b, product.b.shape
        if a in self._inlined:
            self.kept[a] = self._inlined.pop(a)
        blocks = ceil_div(width, COLUMNS)
        packed = g.compute(
            (blocks, depth, COLUMNS),
            lambda n, d, j: select(n * COLUMNS + j < width, b.at(d, n * COLUMNS + j), 0),
        )

        def element(row: Expr, j: Expr) -> Node:
            return formulas.reduce(
                "add", [depth], lambda d: a.at(row, d) * packed.at(j // COLUMNS, d, j % COLUMNS)
            )

        padded = g.value((a.shape[0], blocks * COLUMNS), a.dtype)
        self.kept[padded] = Formula.of(padded.shape, element)
        self._inlined[product.output] = Formula.of(product.output.shape, padded.at)


def _emit_steps(
    builder: ProgramBuilder,
    limits: Limits,
    body: _Body,
    given: Mapping[Value, Tensor],
    histories: Sequence[Tensor],
) -> None:
    count = histories[0].shape[0] - 1
    now = variable("now", count)
    tensors = {**given, **{x: builder.scratch("part", x.shape, x.dtype) for x in body.kept}}

    def rule(node: Node) -> Node:
        if node.op != "read":
            return node
        tensor = tensors[node.value]
        return read(tensor, [*[now] * (len(tensor.shape) > node.value.rank), *node.args])

    def placed(formula: Formula) -> Formula:
        return formula.with_body(rewriting.rewrite(formula.body, rule))

    stages = [_stage(limits, now, [(placed(x), tensors[own], 0)]) for own, x in body.kept.items()]
    for shape in dict.fromkeys(formula.shape for formula in body.results):
        pairs, start = zip(body.results, histories, strict=True), (now + 1) * math.prod(shape)
        parts = [(placed(formula), own, start) for formula, own in pairs if formula.shape == shape]
        stages.append(_stage(limits, now, parts))
    operations = sum(stage.operations for stage in stages)
    if limits.opencl or (limits.threads > 1 and operations >= MIN_SHARED_STEP):
        repeat(builder, "step", count, stages)
        return
    with builder.kernel("steps", "float32", operations * count) as k:
        for number in k.range(count):
            for stage in stages:
                for indices in k.nest(stage.grid[::-1]):
                    stage.write(k, number, indices[::-1])


def _stage(limits: Limits, now: Node, parts: Sequence[tuple[Formula, Tensor, Expr]]) -> Stage:
    """Formulas of one shape, each with its target and its start there. They share their terms."""
    first = parts[0][0]
    *rows, width = first.shape
    wanted = limits.lanes * (1 if limits.opencl else 8 if first.reductions else 2)
    lanes = floor_power_of_two(min(wanted, width, COLUMNS))
    row, block = variable("row", math.prod(rows)), variable("block", ceil_div(width, lanes))
    # The last vector overlaps the one before it, and so is as wide.
    column = clamp(block * lanes, 0, width - lanes)
    place = [*unravel(row, rows), column + lane(lanes)]

    def write(k: KernelWriter, number: Expr, indices: Sequence[Expr]) -> None:
        known = zip((now, block, row), (number, *indices), strict=True)
        code = Vectoriser(k, lanes, {x: value for x, value in known if isinstance(x, Node)})
        for formula, target, start in parts:
            element = addressing.addressed(formula.at(place), lane(lanes))
            value = k.let(code.vector(element, target.dtype, lanes))
            k.store(target, code.value(start + row * width + column), value)

    alone = (
        formula.with_body(rewriting.substitute(formula.body, {now: 0})) for formula, _, _ in parts
    )
    operations = sum(map(loops.operations, alone))
    return Stage((ceil_div(width, lanes), math.prod(rows)), operations, write)
