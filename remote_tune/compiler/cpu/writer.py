"""How a kernel's index space is shared among a CPU's threads."""

import math
from collections.abc import Iterator, Sequence

from remote_tune.compiler.kernel import KernelWriter
from remote_tune.expressions.nodes import Expr, Node, bounds

TASKS_A_THREAD = 16  # enough that an uneven share costs little


def _fewest(extents: Sequence[Expr]) -> int:
    """How many tasks there are in a run that is far below its bounds."""
    return math.prod(max(bounds(n)[0], bounds(n)[1] // 8, 1) for n in extents)


class CpuWriter(KernelWriter):
    _is_shared = False  # every thread enters the kernel, so even a lone task needs an owner

    def grid(self, *extents: Expr, group: Sequence[int] | None = None) -> Iterator[list[Expr]]:
        split, enough = len(extents), TASKS_A_THREAD * self.threads
        while self.threads > 1 and split and _fewest(extents[split:]) < enough:
            split -= 1
        shared = extents[split:][::-1]
        for task in self._tasks(math.prod(shared)):
            outer = self.unravel(task, shared)
            with self.when(self.guard):
                for inner in self.nest(extents[:split][::-1]):
                    yield [*outer, *inner][::-1]

    def grids(
        self, shapes: Sequence[Sequence[Expr]], group: Sequence[int] | None = None
    ) -> Iterator[tuple[int, list[Expr]]]:
        self._is_shared = self.threads > 1 and any(math.prod(shape) != 1 for shape in shapes)
        for number, extents in enumerate(shapes):
            for indices in self.grid(*extents):
                yield number, indices

    def transposed(self, rows: Sequence[Node]) -> Iterator[Node]:
        """x86 and Arm interleave groups of 4 lanes in one instruction, which LLVM does not find."""
        lanes, count = rows[0].lanes, len(rows)
        if lanes % 4 or count == 1:
            yield from super().transposed(rows)
            return

        def interleaved(a: Node, b: Node, pattern: tuple[int, ...]) -> Node:
            picks = [at + p % 4 + lanes * (p // 4) for at in range(0, lanes, 4) for p in pattern]
            return self.let(self.shuffle([a, b], picks))

        singles, pairs = ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))
        mixed = [interleaved(rows[0], rows[1], pattern) for pattern in singles]
        if count == 4:
            lower = [interleaved(rows[2], rows[3], pattern) for pattern in singles]
            mixed = [interleaved(a, b, p) for a, b in zip(mixed, lower, strict=True) for p in pairs]
        for n in range(lanes):
            vector, start = divmod(n % 4 * count, 4)
            start += n // 4 * 4
            yield self.shuffle([mixed[vector]], range(start, start + count))

    def _tasks(self, count: Expr) -> Iterator[Expr]:
        if count != 1 or not self._is_shared:
            yield from self.range(count, parallel=self.threads > 1)
            return
        for task in self.range(2, parallel=True):
            with self.when(task < 1):
                yield 0
