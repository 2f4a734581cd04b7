"""Writes one kernel, in Python's own control flow.

Schedules are written already tiled, vectorised and unrolled. A `for` over one of the generators
here runs its body once and emits a loop; a `for` over a plain range emits the body again for each
value. Each back end has its own writer, which shares out the work.
"""

import contextlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remote_tune.compiler import statements
from remote_tune.compiler.statements import Access, KernelIR, Statement
from remote_tune.compiler.tensor import Tensor, pieces
from remote_tune.expressions import formulas, nodes
from remote_tune.expressions.nodes import INDEX, Expr, Node, apply, constant, make


@dataclass(frozen=True)
class Register:
    """A variable that can be assigned to."""

    name: str
    dtype: str
    lanes: int
    _moment: Callable[[], int]

    @property
    def value(self) -> Node:
        """The register's value when the next statement runs."""
        return make("register", self.dtype, self.lanes, (), Access(self.name, self._moment()))


class KernelWriter(ABC):
    """A kernel computes in its `dtype`: loads convert to it, and stores from it."""

    def __init__(self, dtype: str, threads: int) -> None:
        self.dtype, self.threads = dtype, threads
        self.guard: Expr = True  # unless it holds, the grid is empty
        self._group: tuple[int, ...] = ()
        self._parameters: dict[str, Tensor] = {}
        self._private: dict[str, Tensor] = {}
        self._local: dict[str, Tensor] = {}
        self._work_items: tuple[tuple[Expr, int], ...] = ()
        self._blocks: list[list[Statement]] = [[]]
        self._numbers = itertools.count()

    def ir(self) -> KernelIR:
        parameters, private = (*self._parameters.values(),), (*self._private.values(),)
        ir = KernelIR(parameters, private, self._blocks[0], self._work_items, self._group)
        sizes = {node.value.name: node.value for node in ir.nodes if node.op == "size"}
        more = [tensor for name, tensor in sizes.items() if name not in self._parameters]
        return replace(ir, parameters=(*parameters, *more)) if more else ir

    # Control flow

    @abstractmethod
    def grid(self, *extents: Expr, group: Sequence[int] | None = None) -> Iterator[list[Expr]]:
        """The kernel's parallel index space, fastest axis first: work-items, or threads' tasks.

        An extent may depend on sizes that only a run knows.
        """

    @abstractmethod
    def grids(
        self, shapes: Sequence[Sequence[Expr]], group: Sequence[int] | None = None
    ) -> Iterator[tuple[int, list[Expr]]]:
        """Several index spaces in one kernel. Yields each one's number with its indices."""

    def range(self, extent: Expr, parallel: bool = False) -> Iterator[Expr]:
        if isinstance(extent, int) and extent <= 1:
            yield from range(extent)
            return
        yield from self._loop(extent, parallel)

    def _loop(self, extent: Expr, parallel: bool) -> Iterator[Expr]:
        index = nodes.variable(self._name("i"), max(2, nodes.bounds(extent)[1]))
        self._blocks.append([])
        yield index
        body = self._blocks.pop()
        self._add(statements.For(index, extent, body, parallel))

    def nest(self, extents: Sequence[Expr]) -> Iterator[list[Expr]]:
        """Loops inside each other, slowest first."""
        if not extents:
            yield []
            return
        for index in self.range(extents[0]):
            for rest in self.nest(extents[1:]):
                yield [index, *rest]

    def cases(self, condition: Expr) -> Iterator[bool]:
        """Yields True and then False, for the two branches; or only the one known to hold."""
        if isinstance(condition, bool):
            yield condition
            return
        branches = []
        for holds in (True, False):
            self._blocks.append([])
            yield holds
            branches.append(self._blocks.pop())
        self._add(statements.If(condition, *branches))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._blocks.pop()
        if condition is True:
            self._blocks[-1] += body
        elif condition is not False:
            self._add(statements.If(condition, body))

    # Values

    def let(self, value: Expr) -> Expr:
        """Work a value out here. An index needs none: it moves to where its variables begin."""
        if isinstance(value, Node) and value.op not in ("const", "var", "sum"):
            self._add(statements.Let(value))
        return value

    def as_one(self, index: Expr) -> Expr:
        """An index as one number, so that its terms need no registers or pointers of their own."""
        if not isinstance(index, Node):
            return index
        terms, offset = nodes.terms_of(index)
        factor = math.gcd(offset, *terms.values())
        reduced = nodes.linear({x: n // factor for x, n in terms.items()}, offset // factor)
        return self.let(self.register(reduced).value) * factor

    def registers(self, count: int, lanes: int, dtype: str = "") -> list[Register]:
        names = [self._name("sum") for _ in range(count)]
        for name in names:
            self._add(statements.Declare(name, dtype or self.dtype, lanes))
        return [Register(n, dtype or self.dtype, lanes, self._numbers.__next__) for n in names]

    def register(self, value: Expr) -> Register:
        """A register that starts with a value. A Python number is an index."""
        first = constant(value, INDEX)
        (register,) = self.registers(1, first.lanes, first.dtype)
        self.assign(register, first)
        return register

    def zeros(self, count: int, lanes: int) -> list[Register]:
        return [self.register(self.constant(0, lanes)) for _ in range(count)]

    def assign(self, register: Register, value: Expr) -> None:
        node = nodes.splat(constant(value, register.dtype), register.lanes)
        self._add(statements.Assign(register.name, node))

    def constant(self, value: float, lanes: int = 1) -> Node:
        return constant(value, self.dtype, lanes)

    def shuffle(self, vectors: Sequence[Node], picks: Sequence[int]) -> Node:
        """Lanes picked from the vectors, which are counted end to end."""
        lanes = [(vector, lane) for vector in vectors for lane in range(vector.lanes)]
        picked = [lanes[pick] for pick in picks]
        used = list(dict.fromkeys(vector for vector, _ in picked))
        if len(used) == 1 and picked == [(used[0], lane) for lane in range(used[0].lanes)]:
            return used[0]
        if len(used) == 1 and used[0].lanes == 1:
            return nodes.splat(used[0], len(picks))
        starts = dict(zip(used, itertools.accumulate([0, *(x.lanes for x in used)]), strict=False))
        order = tuple(starts[vector] + lane for vector, lane in picked)
        return make("shuffle", used[0].dtype, len(picks), tuple(used), order)

    def transposed(self, rows: Sequence[Node]) -> Iterator[Node]:
        """The columns of 1, 2 or 4 vectors."""
        lanes = rows[0].lanes
        return (self.shuffle(rows, range(n, lanes * len(rows), lanes)) for n in range(lanes))

    def folded(self, kind: str, vector: Node) -> Node:
        """All the lanes of a vector, reduced to one."""
        while (half := vector.lanes // 2) > 0:
            vector = self.let(vector)
            vector = apply(kind, *(self.shuffle([vector], range(x, x + half)) for x in (0, half)))
        return vector

    def exact(self, op: str, *operands: Node) -> Node:
        """A correctly rounded `div` or `sqrt`, as a CPU's own are."""
        return apply(op, *operands)

    def all(self, *conditions: Expr) -> Expr:
        result: Any = True
        for condition in conditions:
            result = apply("and", result, condition)
        return result

    def min(self, a: Expr, b: Expr) -> Expr:
        return apply("min", a, b)

    def max(self, a: Expr, b: Expr) -> Expr:
        return apply("max", a, b)

    def unravel(self, index: Expr, extents: Sequence[Expr]) -> list[Expr]:
        """The digits of a number that is less than their product, slowest axis first."""
        pairs = zip(formulas.unravel(index, extents), formulas.upper(extents), strict=True)
        is_fixed = not any(isinstance(extent, Node) for extent in extents)
        return [digit if is_fixed else self.min(digit, most - 1) for digit, most in pairs]

    # Memory

    def private(self, hint: str, size: int, dtype: str = "") -> Tensor:
        """Memory for this task alone."""
        tensor = Tensor.dense(self._name(hint), hint, dtype or self.dtype, (size,))
        self._private[tensor.name] = tensor
        return tensor

    def load(
        self, tensor: Tensor, index: Expr, lanes: int = 1, dtype: str = "", again: bool = False
    ) -> Node:
        """Consecutive elements. `again` keeps a CPU from copying them from another register."""
        access = Access(self._use(tensor), next(self._numbers), again)
        where = constant(index + tensor.offset, INDEX)
        value = make("load", tensor.dtype, lanes, (where,), access)
        return self.let(nodes.cast(value, dtype or self.dtype))

    def prefetch(self, tensor: Tensor, index: Expr) -> None:
        """Ask a CPU to bring a line into its second cache. The place need not exist."""
        access, where = Access(self._use(tensor), next(self._numbers)), index + tensor.offset
        self.let(make("prefetch", tensor.dtype, 1, (constant(where, INDEX),), access))

    def gather(
        self, tensor: Tensor, index: Expr, lanes: int, valid: int, stride: int = 1, dtype: str = ""
    ) -> Node:
        """Load `valid` elements, `stride` apart, and fill the other lanes with zeros."""
        if stride == 1 and valid >= lanes:
            return self.load(tensor, index, lanes, dtype)
        runs = pieces(valid, lanes) if stride == 1 else [(i, 1) for i in range(min(valid, lanes))]
        parts = [self.load(tensor, index + start * stride, size, dtype) for start, size in runs]
        parts += [constant(0, dtype or self.dtype)] * (lanes - valid)
        return self.let(self.shuffle(parts, range(lanes)))

    def store(self, tensor: Tensor, index: Expr, value: Expr) -> None:
        stored = constant(nodes.cast(value, tensor.dtype), tensor.dtype)
        self._add(statements.Store(self._use(tensor), index + tensor.offset, stored))

    def _use(self, tensor: Tensor) -> str:
        if tensor.name not in self._private and tensor.name not in self._local:
            self._parameters.setdefault(tensor.name, tensor)
        return tensor.name

    def _add(self, statement: Statement) -> None:
        self._blocks[-1].append(statement)

    def _name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"
