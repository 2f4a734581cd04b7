"""Adding operations to a graph. Whatever depends on constants alone is worked out at once."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from remote_tune.expressions import formulas, nodes
from remote_tune.expressions.arrays import Array, evaluate
from remote_tune.expressions.formulas import Extent, Formula, Shape, upper
from remote_tune.expressions.nodes import Expr, Node, apply, bounds, select
from remote_tune.expressions.sizes import Size, Sizes, as_extent, chosen, is_fixed, most
from remote_tune.graph.layers import Layer
from remote_tune.graph.operations import Compute, Origin, Procedure, Value
from remote_tune.graph.procedures import Algorithm
from remote_tune.graph.shape_arithmetic import ShapeArithmetic
from remote_tune.protocol.messages import MAX_BLOB_BYTES
from remote_tune.spilling import spilled
from remote_tune.workloads.blocks import BlockFormat

DTYPES = (
    *("float16", "float32", "float64", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
MAX_LENGTH = 1024  # the default bound of a size that the data decides
MISFIT = "its sizes do not fit together"


class Unsupported(Exception):
    """An operator cannot be built. The text says why, in words that follow its name."""


@dataclass(frozen=True)
class Quantized:
    """The integers that a float tensor was made from: (integers - zero) * scale."""

    integers: Value
    scale: Value
    zero: Value

    @property
    def is_uniform(self) -> bool:
        return math.prod(self.scale.shape) == math.prod(self.zero.shape) == 1


@dataclass(frozen=True)
class Blocked:
    """Weights of a depth and some columns, packed by a format."""

    format: BlockFormat
    shape: Shape
    tensors: Mapping[str, Value]  # by BlockMatmul's names for them


@dataclass
class State:
    """A tensor that lasts from run to run. A run that succeeds leaves `next` in its place."""

    name: str  # the file's; ours start with %
    value: Value
    next: Value
    initial: Array
    output: str = ""  # the file's name for `next`, if it gives that and takes `value`
    is_in_place: bool = False  # whether `next` only adds to it, and so is written in its memory

    @property
    def next_name(self) -> str:
        return self.output or f"{self.name}:next"


class GraphBuilder:
    def __init__(self, max_length: int = MAX_LENGTH) -> None:
        self.operations: list[Layer] = []
        self.origin = Origin("", "")  # given to the operations that follow
        self.quantized: dict[Value, Quantized] = {}
        self.packings: dict[object, Blocked] = {}  # by their contents
        self.first_rows: dict[tuple[Value, int], Value] = {}  # of tables that many layers read
        self.blocked: dict[Value, tuple[Blocked, bool]] = {}  # and whether it is their transpose
        self.given, self.kept = set[Value](), set[Value]()  # the inputs; and those that are state
        self.grown: dict[Value, Value] = {}  # tensors that are an input and then more, with that
        self.appended: dict[Value, tuple[Value, int]] = {}  # if joined: the rest, and the axis
        self.steps = set[Extent]()  # by how much they grow. A decoder's is often 1
        self.full_masks: list[Value] = []  # sums of inputs that must be all ones
        self.flags: dict[Value, None] = {}  # of the branches that are skipped unless they are taken
        self.assertions: list[str] = []  # the error that a run gives if it breaks each
        self.failed: Value | None = None  # the number of the first that it broke, from 1; else 0
        self.states: list[State] = []
        self.max_length, self.sizes = max_length, Sizes(self.require)
        self.arithmetic = ShapeArithmetic(self.sizes)
        self.tested = set[tuple[Extent, ...]]()  # the shapes and conditions of `refuse_if`
        self.required: dict[Node, None] = {}  # conditions on sizes, which every run must meet
        self.counts: dict[object, Extent] = {}  # sizes from the data, by what they count
        self._numbers = itertools.count()

    def value(self, shape: Sequence[Extent], dtype: str) -> Value:
        """Make a tensor for an input, or for the result of an operation about to be added."""
        if dtype not in DTYPES:
            raise Unsupported(f"it uses the type {dtype}")
        extents = tuple(at_least(as_extent(n), 0) for n in shape)
        if math.prod(upper(extents)) * np.dtype(dtype).itemsize >= MAX_BLOB_BYTES:
            cure = "" if is_fixed(extents) else f", at {upper(extents)}: lower the sizes' bounds"
            raise Unsupported(f"it has a tensor of over {MAX_BLOB_BYTES >> 30} GiB{cure}")
        return Value(f"%{next(self._numbers)}", extents, dtype)

    def constant(self, data: Any, dtype: str | None = None) -> Value:
        array = spilled(np.asarray(data, dtype))
        return Value(f"%{next(self._numbers)}", array.shape, array.dtype.name, array)

    def compute(
        self, shape: Sequence[Extent], element: Callable[..., Expr], dtype: str = ""
    ) -> Value:
        """Add a tensor whose `element` takes coordinates. One that may be empty needs `dtype`."""
        shape = tuple(map(as_extent, shape))
        if 0 in shape and dtype:
            return self._empty(shape, dtype)
        formula = Formula.of(shape, element)
        if formula.body.dtype == nodes.INDEX:
            formula = Formula(formula.shape, formula.body.astype("int64"))
        output = self.value(shape, formula.body.dtype)
        if 0 in shape:
            return self._empty(shape, output.dtype)
        for source in formula.sources:
            if source.shape == shape and formula.body is source.at(*formula.axes):
                return source
            if source.dtype not in DTYPES and source.data is None:
                raise Unsupported(f"it uses the type {source.dtype}")
        if is_fixed(shape) and all(source.data is not None for source in formula.sources):
            return self.constant(evaluate(formula, lambda source: source.data))
        if (values := self.arithmetic.add(output, formula)) is not None:
            return self.constant(values)
        self.operations.append(Compute((self.origin,), output, formula))
        return output

    def _empty(self, shape: Sequence[Extent], dtype: str) -> Value:
        if is_fixed(shape):
            return self.constant(np.zeros(shape, dtype))
        output, zero = self.value(shape, dtype), nodes.constant(0, dtype)
        self.operations.append(Compute((self.origin,), output, Formula(upper(shape), zero)))
        return output

    def map(self, function: Callable[..., Expr], *operands: Value) -> Value:
        """Add an element-wise function of tensors that broadcast as NumPy's do."""
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return self.compute(shape, lambda *i: function(*(element(x, i, shape) for x in operands)))

    def cast(self, x: Value, dtype: str) -> Value:
        if x.data is not None:
            with np.errstate(all="ignore"):
                return x if x.dtype == dtype else self.constant(x.data.astype(dtype))
        return self.map(lambda value: value.astype(dtype), x)

    def procedure(
        self, algorithm: Algorithm, inputs: Sequence[Value], results: Sequence[tuple[Shape, str]]
    ) -> tuple[Value, ...]:
        """Add a procedure, which sees each tensor at its bounds."""
        outputs = tuple(self.value(shape, dtype) for shape, dtype in results)
        self.operations.append(Procedure((self.origin,), outputs, tuple(inputs), algorithm))
        return outputs

    def refuse_if(self, shape: Sequence[Extent], is_bad: Callable[..., Expr], problem: str) -> None:
        """Fail a run where `is_bad` holds at any coordinates. If all would, raise Unsupported."""
        # Only the first failure is reported, so a test that was already made can never be.
        if (test := (*shape, Formula.of(shape, is_bad).body)) in self.tested:
            return
        if not self._asserted(shape, is_bad, f"{self.origin} was given {problem}"):
            raise Unsupported(f"it has {problem}")
        self.tested |= {test}

    def require(self, condition: Expr, problem: str) -> None:
        """Fail a run whose sizes break a condition. If all would, raise Unsupported."""
        if (condition := self.sizes.decided(condition)) is False:
            raise Unsupported(problem)
        if condition is not True and condition not in self.required:
            self.required[condition] = None
            self._asserted((), lambda: ~condition, f"{self.origin} cannot run: {problem}")

    def _asserted(self, shape: Sequence[Extent], is_bad: Callable[..., Expr], error: str) -> bool:
        number = len(self.assertions) + 1

        def marked(*i: Expr) -> Node:
            return nodes.constant(select(is_bad(*i), number, 0, "int32"), "int32")

        if 0 in shape:
            return True
        largest = functools.partial(formulas.reduce, "max", shape, marked)
        failed = self.compute(
            (), lambda: largest() if is_fixed(shape) else apply("max", largest(), 0)
        )
        if failed.data is None:
            self.assertions.append(error)
            self.note_failure(failed)
        return failed.data is None or not failed.data

    def note_failure(self, failed: Value) -> None:
        """Keep the first failure in the run's status: what follows from it may be bad too."""
        first = self.failed
        self.failed = self.map(lambda a, b: select(a > 0, a, b), first, failed) if first else failed


def at_least(n: Extent, low: int, problem: str = MISFIT) -> Extent:
    """Return a size that a run fails to have unless it is that large."""
    if isinstance(n, Size):
        n.sizes.require(n.low >= low or apply("le", low, n), problem)
    elif n < low:
        raise Unsupported(problem)
    return most(n, low)


def same_size(a: Extent, b: Extent, problem: str = MISFIT) -> Extent:
    """Return the simpler of two sizes that must be equal, or a run fails."""
    if a == b:
        return a
    if is_fixed((a, b)):
        raise Unsupported(problem)
    (sizes := (a if isinstance(a, Size) else b).sizes).require(apply("eq", a, b), problem)
    return min(a, b, key=lambda n: (isinstance(n, Size), n not in sizes.lengths, bounds(n)[1]))


def _may_be_one(n: Extent) -> bool:
    return bounds(n)[0] <= 1 <= bounds(n)[1]


def broadcast_shape(*shapes: Sequence[Extent]) -> tuple[Extent, ...]:
    def joined(a: Extent, b: Extent) -> Extent:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        problem = f"the shapes {' and '.join(map(str, shapes))} do not broadcast"
        if not (_may_be_one(a) or _may_be_one(b)):
            return same_size(a, b, problem)
        sizes, ones = (a if isinstance(a, Size) else b).sizes, [apply("eq", n, 1) for n in (a, b)]
        for own, is_one in ((a, ones[1]), (b, ones[0])):
            if own in sizes.lengths:  # a mask must suit a cache, and never stretches it
                sizes.require(apply("eq", a, b) | is_one, problem)
                return own
        sizes.require(apply("eq", a, b) | ones[0] | ones[1], problem)
        return (
            a if not _may_be_one(a) else b if not _may_be_one(b) else chosen(ones[0], b, a, sizes)
        )

    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(joined, column) for column in columns)[::-1]


def element(x: Value, coordinates: Sequence[Expr], shape: Sequence[Extent] = ()) -> Node:
    """Read `x` at the last coordinates, as in broadcasting. A lone constant becomes a literal.

    With the `shape` that it is broadcast to, an axis also stretches if its size is 1 in a run.
    """
    if x.data is not None and x.data.size == 1:
        return nodes.constant(x.data.item(), x.dtype)
    places = list(coordinates[len(coordinates) - x.rank :])
    for axis, (own, whole) in enumerate(zip(x.shape[::-1], shape[::-1], strict=False), 1):
        if isinstance(own, Size) and own != whole and _may_be_one(own):
            places[-axis] = apply("min", places[-axis], most(own - 1, 0))
    return x.at(*places)
