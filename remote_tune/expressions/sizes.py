"""Sizes that are known only when a model runs, and always lie within bounds.

A `size` node is a number that the run keeps in a scalar tensor: a dimension from the caller, or a
count from the data. Every other size is an index expression of those. Each is also worked out for
all their values, where those are few enough. That gives it exact bounds, and shows which are equal.
"""

import functools
import hashlib
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from remote_tune.expressions import nodes, rewriting
from remote_tune.expressions.arrays import Array, evaluate
from remote_tune.expressions.formulas import Extent, Formula
from remote_tune.expressions.nodes import INDEX, Expr, Node, Symbolic, apply, bounds, known, make

MAX_TABLE = 1 << 18  # combinations of values


class NotFixed(Exception):
    """Some code needed the value of a size, which only a run has."""


def _arithmetic(function: Callable[[Expr, Expr], Expr], swapped: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if isinstance(other, Node):
            return NotImplemented
        if not isinstance(other, Size | int | np.integer):
            raise NotFixed
        operands = self.node, other.node if isinstance(other, Size) else int(other)
        result = function(*(operands[::-1] if swapped else operands))
        if not (isinstance(result, bool) or getattr(result, "dtype", "") == "bool"):
            return self.sizes.of(result)
        if isinstance(truth := self.sizes.decided(result), Node):
            raise NotFixed
        return truth

    return method


def _product(*operands: Expr) -> Expr:
    """Multiply in one order, so that equal products are one node even where there is no table."""
    waiting, factors, scale = list(operands), [], 1
    while waiting:
        terms, offset = nodes.terms_of(x := waiting.pop())
        if (common := math.gcd(offset, *terms.values())) != 1 or not terms:
            scale *= common if terms else offset
            waiting += [x // common] if terms else []
        elif x.op == "mul":
            waiting += x.args
        else:
            factors.append(x)
    return functools.reduce(operator.mul, sorted(factors, key=lambda x: x.key)) * scale


def _division(function: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    def divide(a: Expr, b: Expr) -> Expr:
        if bounds(b)[0] < 0 or (isinstance(b, Node) and bounds(a)[0] < 0):
            raise NotFixed
        return function(a, b)

    return divide


def _both_ways(function: Callable[[Expr, Expr], Expr]) -> tuple[Any, Any]:
    return _arithmetic(function), _arithmetic(function, swapped=True)


class Size(Symbolic):
    """A size with an int's arithmetic. `==` is true of sizes that are equal in every run.

    `<` and its like raise NotFixed unless every run gives the same answer, as `int()` always does.
    So an operator that was written for fixed sizes is either right, or refused.
    """

    def __init__(self, sizes: "Sizes", node: Node, low: int, high: int) -> None:
        self.sizes, self.node, self.low, self.high = sizes, node, low, high

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(_product)
    __floordiv__, __rfloordiv__ = _both_ways(_division(nodes.quotient))
    __mod__, __rmod__ = _both_ways(_division(nodes.remainder))
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __array_ufunc__ = None

    def __neg__(self) -> Extent:
        return self * -1

    def __bool__(self) -> bool:
        if self.low <= 0 <= self.high:
            raise NotFixed
        return True

    def __index__(self, *_: Any) -> NoReturn:
        raise NotFixed

    __int__ = __float__ = __pow__ = __index__

    def __truediv__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Node) else self.__index__()

    __rtruediv__ = __truediv__

    def __repr__(self) -> str:
        return f"{self.low}..{self.high}"


def as_extent(n: Any) -> Extent:
    return n if isinstance(n, Size) else int(n)


def is_fixed(shape: Iterable[Extent]) -> bool:
    return not any(isinstance(n, Size) for n in shape)


def least(a: Extent, b: Extent) -> Extent:
    return _extreme("min", a, b)


def most(a: Extent, b: Extent) -> Extent:
    return _extreme("max", a, b)


def _extreme(kind: str, a: Extent, b: Extent) -> Extent:
    for low, high in ((a, b), (b, a)):
        if bounds(low)[1] <= bounds(high)[0]:
            return low if kind == "min" else high
    return (a if isinstance(a, Size) else b).sizes.of(apply(kind, a, b))


def chosen(condition: Expr, a: Extent, b: Extent, sizes: "Sizes") -> Extent:
    """One of two sizes, by a condition on sizes."""
    return sizes.of(nodes.select(sizes.decided(condition), a, b))


class Sizes:
    """All the sizes of one graph. `require` makes a run fail unless a condition on them holds."""

    def __init__(self, require: Callable[[Expr, str], None]) -> None:
        self.require = require
        self.limits: dict[Node, Extent] = {}  # of each `size` node, in the order of their making
        self.definitions: dict[Node, Node] = {}  # of those that only look up other sizes
        self.caps: dict[Size, int] = {}  # past which every run fails, so that it needs no room
        self.lengths = set[Extent]()  # of states that have grown. Any other size gives way to them
        self._by_node: dict[Node, Extent] = {}
        self._by_table: dict[tuple[Any, ...], Size] = {}

    def add(self, scalar: Any, low: int, limit: Extent, definition: Node | None = None) -> Node:
        """The node for an int32 tensor, which its writer keeps within these bounds."""
        node = make("size", INDEX, 1, (), scalar, low, bounds(limit)[1])
        self.limits[node] = limit
        if definition is not None:
            self.definitions[node] = definition
        return node

    def of(self, index: Expr) -> Extent:
        """The int or the Size for an index that depends on nothing but sizes."""
        if not isinstance(index := known(index), Node):
            return int(index)
        if index not in self._by_node:
            table = self.table(index)
            found = self.like(*table) if table else None
            if found is None:
                ends = (int(table[1].min()), int(table[1].max())) if table else bounds(index)
                found = Size(self, index, *ends) if ends[0] < ends[1] else ends[0]
                self._by_table.update({_key(*table): found} if table else {})
            self._by_node[index] = found
        return self._by_node[index]

    def like(self, own: list[Node], values: Array) -> Extent | None:
        """The size that has this table, if there is one yet."""
        return self._by_table.get(_key(own, values)) if own else int(values)

    def decided(self, condition: Expr) -> Expr:
        """The condition as a bool, if every run gives the same."""
        if not isinstance(condition, Node) or (found := self.table(condition)) is None:
            return condition
        return condition if found[0] else bool(found[1])

    def spelled_out(self, node: Expr) -> Expr:
        """An expression in terms of dimensions and counts alone."""
        while not self.definitions.keys().isdisjoint(rewriting.sizes(node)):
            node = rewriting.replace(node, self.definitions)
        return node

    def table(self, node: Node) -> tuple[list[Node], Array] | None:
        """The `size` nodes that matter, and its value at each of theirs. None if they are many."""
        used = set(rewriting.sizes(node := self.spelled_out(node)))
        own = [leaf for leaf in self.limits if leaf in used]
        shape = [leaf.high - leaf.low + 1 for leaf in own]
        if math.prod(shape) > MAX_TABLE:
            return None

        def element(*i: Expr) -> Expr:
            return rewriting.replace(node, {x: x.low + n for x, n in zip(own, i, strict=True)})

        values = evaluate(Formula.of(shape, element), lambda source: source.data)
        for axis in reversed(range(len(own))):
            if (values == (first := values.take([0], axis))).all():
                values = first.squeeze(axis)
                del own[axis]
        return own, np.asarray(values, order="C")


def _key(own: list[Node], values: Array) -> tuple[Any, ...]:
    return *own, hashlib.sha256(values.astype(np.int64).tobytes()).digest()
