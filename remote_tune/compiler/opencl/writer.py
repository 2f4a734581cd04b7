"""How a kernel's index space becomes work-items."""

import math
from collections.abc import Iterator, Sequence

from remote_tune.compiler import exact
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.expressions.formulas import is_inside, upper
from remote_tune.expressions.nodes import Expr, Node, apply, variable


class OpenCLWriter(KernelWriter):
    def grid(self, *extents: Expr, group: Sequence[int] | None = None) -> Iterator[list[Expr]]:
        self._group = tuple(group or ())
        most = [max(extent, 1) for extent in upper(extents)]
        indices = [variable(name, extent) for name, extent in zip("xyz", most, strict=False)]
        self._work_items = tuple(zip(indices, most, strict=True))
        with self.when(self.all(self.guard, is_inside(indices, extents))):
            yield indices

    def grids(
        self, shapes: Sequence[Sequence[Expr]], group: Sequence[int] | None = None
    ) -> Iterator[tuple[int, list[Expr]]]:
        """The index spaces lie one after another along x."""
        for (item,) in self.grid(sum(map(math.prod, shapes)), group=group):
            yield from self._spaces(item, list(enumerate(shapes)))

    def exact(self, op: str, *operands: Node) -> Node:
        if operands[0].dtype != "float32":  # OpenCL rounds float64 correctly
            return super().exact(op, *operands)
        return self.let(exact.quotient(*operands) if op == "div" else exact.root(*operands))

    def _spaces(
        self, item: Expr, shapes: Sequence[tuple[int, Sequence[Expr]]]
    ) -> Iterator[tuple[int, list[Expr]]]:
        if len(shapes) == 1:
            number, extents = shapes[0]
            own = self.min(self.max(item, 0), math.prod(upper(extents)) - 1)  # shows its bounds
            yield number, self.unravel(own, extents[::-1])[::-1]
            return
        half = len(shapes) // 2
        count = sum(math.prod(extents) for _, extents in shapes[:half])
        for is_early in self.cases(apply("lt", item, count)):
            rest = (item, shapes[:half]) if is_early else (item - count, shapes[half:])
            yield from self._spaces(*rest)
