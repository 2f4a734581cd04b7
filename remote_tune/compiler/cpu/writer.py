"""How a kernel's index space is shared among a CPU's threads."""

import math
from collections.abc import Iterator, Sequence

from remote_tune.compiler.kernel import KernelWriter
from remote_tune.expressions.nodes import Expr

TASKS_A_THREAD = 16  # enough that an uneven share costs little


class CpuWriter(KernelWriter):
    _is_shared = False  # every thread enters the kernel, so even a lone task needs an owner

    def grid(self, *extents: int, group: Sequence[int] | None = None) -> Iterator[list[Expr]]:
        split, enough = len(extents), TASKS_A_THREAD * self.threads
        while self.threads > 1 and split and math.prod(extents[split:]) < enough:
            split -= 1
        shared = extents[split:][::-1]
        for task in self._tasks(math.prod(shared)):
            outer = self.unravel(task, shared)
            for inner in self.nest(extents[:split][::-1]):
                yield [*outer, *inner][::-1]

    def grids(self, shapes: Sequence[Sequence[int]]) -> Iterator[tuple[int, list[Expr]]]:
        self._is_shared = self.threads > 1 and max(map(math.prod, shapes)) > 1
        for number, extents in enumerate(shapes):
            for indices in self.grid(*extents):
                yield number, indices

    def _tasks(self, count: int) -> Iterator[Expr]:
        if count > 1 or not self._is_shared:
            yield from self.range(count, parallel=self.threads > 1)
            return
        for task in self.range(2, parallel=True):
            with self.when(task < 1):
                yield 0
