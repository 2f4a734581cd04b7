"""Entry points: which bounds a model is compiled for, and what a run at those takes and leaves."""

from collections.abc import Iterator, Sequence

from remote_tune.errors import UsageError
from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Extent, Formula, Shape
from remote_tune.expressions.functions import equal
from remote_tune.expressions.nodes import Expr, apply, cast, constant, select
from remote_tune.expressions.sizes import Size, is_fixed
from remote_tune.graph.bounding import Bounding
from remote_tune.graph.imported import Imported
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.program.program import Buffer, Role

MAX_ENTRIES = 3
MIN_SAVED_FLOPS = 1e6


def entry_bounds(imported: Imported) -> Iterator[Shape]:
    """Yield each entry point's bounds, largest first. Each does at most half the work of the last.

    Kernels stop at their counts anyway. Lower bounds give them tiles that suit small sizes,
    tensors that lie closer together, and on a GPU fewer idle work-items.
    """
    every = imported.dimensions.values()
    highs, step = tuple(x.high for x in every), 4 if len(every) == 1 else 2
    yield highs
    if token := _for_one_token(imported):
        yield token
        return
    most = _flops(imported, highs)
    for _ in range(MAX_ENTRIES - 1):
        highs = tuple(max(-(-high // step), x.low) for high, x in zip(highs, every, strict=True))
        try:
            flops = _flops(imported, highs)
        except UsageError:  # a window is larger than its input
            return
        if most - flops >= max(flops, MIN_SAVED_FLOPS):
            yield highs
            most = flops


def _for_one_token(imported: Imported) -> Shape:
    """A decoder has one other entry point: for a single new token, and a cache of any length."""
    steps = (x.node for x in imported.graph.steps if isinstance(x, Size))
    scalars, every = {x.value for x in rewriting.sizes(*steps)}, imported.dimensions
    highs = tuple(1 if scalar in scalars and x.low <= 1 else x.high for scalar, x in every.items())
    return highs if highs != tuple(x.high for x in every.values()) else ()


def _bounding(imported: Imported, highs: Shape) -> Bounding:
    return Bounding(imported.graph.sizes, dict(zip(imported.dimensions, highs, strict=True)))


def _flops(imported: Imported, highs: Shape) -> int:
    bounding = _bounding(imported, highs)
    tuned = (x for x in imported.graph.operations if isinstance(x, TunedLayer))
    return sum(
        x.workload.flops for y in tuned for x in bounding.layers(y) if isinstance(x, TunedLayer)
    )


class Ends:
    """The tensors that a run at some bounds is given, and those that it leaves."""

    def __init__(self, imported: Imported, highs: Shape) -> None:
        self._graph, self._bounding = imported.graph, _bounding(imported, highs)
        self._copies: dict[Value, Value] = {}
        self._sizes: list[Size] = []  # those that the status gives
        self.buffers: dict[Value, Buffer] = {}
        named = zip(imported.output_names, imported.outputs.values(), strict=True)
        self.outputs = {name: self._copy(name, x) for name, x in named}
        numbers = {scalar: n for n, scalar in enumerate(imported.dimensions, 1)}
        for name, x in imported.inputs.items():
            sizes = [numbers[n.node.value] if isinstance(n, Size) else 0 for n in x.shape]
            self._declare(self._bounding.value(x), Role.INPUT, name, sizes)
        for name, x in self.outputs.items():
            self._declare(x, Role.OUTPUT, name, self._places(self._copies[x].shape))
        for number, scalar in enumerate(imported.dimensions):
            self._declare(scalar, Role.SIZE, f"%size{number}", ())
        self._states: dict[Value, Value] = {}
        self.in_place: dict[Value, Value] = {}  # states, by the next values that share their memory
        for state in self._graph.states:
            own = self._bounding.value(state.value)
            if state.is_in_place:
                self.in_place[self._bounding.value(state.next)] = own
            else:
                self._states[own] = self._copy(f"{state.name}.next", state.next)
            places = self._places(state.next.shape if not is_fixed(state.value.shape) else ())
            self._declare(own, Role.STATE, state.name, places)
        self.status = None
        is_idle = all(0 in x.shape for x in self._copies)  # and a Program needs a launch
        if self._graph.failed or self._sizes or is_idle:
            self.status = Value("%status", (1 + len(self._sizes),), "int32")
            self._declare(self.status, Role.STATUS, self.status.name, ())

    @property
    def next_states(self) -> list[Value]:
        return list(self._states.values())

    @property
    def scalars(self) -> list[Value]:
        """The tensors that hold sizes."""
        return self._bounding.scalars

    @property
    def results(self) -> tuple[Value, ...]:
        """The tensors that no pass may do away with."""
        others = *filter(None, [self.status]), *self.scalars, *self._graph.flags
        return (*self._copies, *self.in_place, *others)

    def bounded(self, x: Value) -> Value:
        return self._bounding.value(x)

    def layers(self) -> list[Layer]:
        """The graph's operations, and then those that give the results."""
        layers = [x for y in self._graph.operations for x in self._bounding.layers(y)]
        for copy, source in self._copies.items():
            layers.append(
                Compute((), copy, Formula.of(copy.shape, self._bounding.value(source).at))
            )
        if self.status:
            layers.append(Compute((), self.status, Formula.of(self.status.shape, self._reported)))
        return layers

    def updates(self) -> list[tuple[Value, Compute]]:
        """Each state, and its copy from the next unless the run failed. Sizes' own come last."""

        def update(state: Value, new: Value) -> tuple[Value, Compute]:
            def element(*i: Expr) -> Expr:
                has_failed = self.status is not None and self.status.at(0) > 0
                return select(has_failed, state.at(*i), new.at(*i))

            ends = zip(new.extents, state.shape, strict=True)
            counts = [apply("min", count, bound) for count, bound in ends]
            return state, Compute((), state.with_counts(counts), Formula.of(state.shape, element))

        return [update(*pair) for pair in sorted(self._states.items(), key=lambda x: not x[0].rank)]

    def _copy(self, name: str, source: Value) -> Value:
        own = self._bounding.value(source)
        self._copies[copy := Value(name, own.shape, own.dtype, counts=own.counts)] = source
        return copy

    def _declare(self, x: Value, role: Role, name: str, sizes: Sequence[int]) -> None:
        self.buffers[x] = Buffer(
            name, x.dtype, x.shape, role, sizes=tuple(sizes) if any(sizes) else ()
        )

    def _places(self, shape: Sequence[Extent]) -> list[int]:
        self._sizes += dict.fromkeys(
            n for n in shape if isinstance(n, Size) and n not in self._sizes
        )
        return [self._sizes.index(n) + 1 if isinstance(n, Size) else 0 for n in shape]

    def _reported(self, place: Expr) -> Expr:
        result = self._graph.failed.at() if self._graph.failed else constant(0, "int32")
        for number, size in enumerate(self._sizes, 1):
            count = constant(cast(self._bounding.count(size), "int32"), "int32")
            result = select(equal(place, number), count, result)
        return result
