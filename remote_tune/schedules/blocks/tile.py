"""A register tile that reads block-quantised weights as they are packed."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from remote_tune.compiler.kernel import KernelWriter, Register
from remote_tune.compiler.tensor import WORD, Tensor
from remote_tune.expressions.nodes import Expr, Node, constant
from remote_tune.schedules.blocks.dots import NARROW_TERMS, Dot
from remote_tune.schedules.blocks.rows import Rows, centre
from remote_tune.schedules.template import Tensors
from remote_tune.workloads.blocks import PANEL, BlockMatmul

NIBBLES, SIGN_BITS = 0x0F0F0F0F, -0x7F7F7F80
PREFETCHED_STEPS = 64  # each a cache line

Load = Callable[[Expr, int], list[Node]]  # a step's operands, for one of the tile's vectors
Pick = Callable[[int, int, int], Node]  # a row's nth element, in some lanes


@dataclass(frozen=True)
class Weights:
    """Some neighbouring vectors of columns. A step is one word of each column."""

    k: KernelWriter
    workload: BlockMatmul
    tensors: Tensors
    dot: Dot | None
    first: Expr  # column
    vectors: int
    lanes: int
    prefetches: bool = False
    unpacked: Tensor | None = None  # if a task has all their operands in its own memory

    @property
    def steps(self) -> int:
        """Of a block."""
        return self.workload.format.block // self.workload.format.per_word

    @property
    def operands(self) -> int:
        """That a step gives: floats, or words of bytes or of nibbles."""
        it = self.workload.format
        return it.per_word if self.dot is None else 2 if it.bits == 4 or self.dot.widen else 1

    def _index(self, tensor: Tensor, step: Expr, vector: int) -> Expr:
        column = self.first + vector * self.lanes
        return (column // PANEL * tensor.shape[1] + step) * PANEL + column % PANEL

    def of_block(self, name: str, block: Expr, vector: int, dtype: str = "") -> Node:
        """Its scales or its zero points."""
        tensor = self.tensors[name]
        return self.k.load(tensor, self._index(tensor, block, vector), self.lanes, dtype)

    def loader(self, block: Expr) -> Load:
        """Begin a block. The steps that are then loaded count from its first."""
        k, it, first = self.k, self.workload.format, block * self.steps
        if (unpacked := self.unpacked) is not None:
            return lambda step, vector: [
                k.load(unpacked, self._place(first + step, vector, n), self.lanes, unpacked.dtype)
                for n in range(self.operands)
            ]
        terms = []
        for vector in range(self.vectors if self.dot is None else 0):
            scale = self.of_block("scales", block, vector)
            zero = self.of_block("zeros", block, vector) if it.zero_points else it.middle
            terms.append((scale, k.let(-(scale * zero))))

        def load(step: Expr, vector: int) -> list[Node]:
            index = self._index(words := self.tensors["b"], first + step, vector)
            if self.prefetches and vector * self.lanes % PANEL == 0:
                k.prefetch(words, index + PREFETCHED_STEPS * PANEL)
            word = k.load(words, index, self.lanes, "int32")
            if self.dot is None:
                (scale, shift), mask = terms[vector], 2 * it.middle - 1
                integers = (word >> n & mask for n in range(0, 32, it.bits))
                return [x.astype("float32") * scale + shift for x in integers]
            if self.operands == 2:
                return [word & NIBBLES, word >> 4 & NIBBLES]
            return [word ^ SIGN_BITS if centre(it, self.dot) else word]

        return load

    def unpacking(self) -> Self:
        """Put all their operands in the task's own memory, for its tiles to share."""
        k, blocks = self.k, self.workload.format.blocks(self.workload.depth)
        size = blocks * self.steps * self.operands * self.vectors * self.lanes
        target = k.private("panel", size, "int32" if self.dot else "float32")
        for block in k.range(blocks):
            load = self.loader(block)
            changes = [self.for_panel(block, vector) for vector in range(self.vectors)]
            for step in k.range(self.steps):
                for vector, changed in enumerate(changes):
                    for n, operand in enumerate(load(step, vector)):
                        place = self._place(block * self.steps + step, vector, n)
                        k.store(target, place, changed(operand))
        return replace(self, unpacked=target)

    def for_panel(self, block: Expr, vector: int) -> Callable[[Node], Node]:
        """What becomes of an operand as it is unpacked."""
        return lambda operand: operand

    def _place(self, step: Expr, vector: int, number: int) -> Expr:
        return ((step * self.operands + number) * self.vectors + vector) * self.lanes


class BlockTile:
    """Takes `height` of the rows, from the `first`."""

    def __init__(self, weights: Weights, rows: Rows, first: Expr, height: int, row_lanes: int):
        self._k, self._weights, self._rows, self._first_row = weights.k, weights, rows, first
        self._format, self._row_lanes = weights.workload.format, row_lanes
        self.sums = [self._k.zeros(weights.vectors, weights.lanes) for _ in range(height)]
        self._places = [*itertools.product(range(height), range(weights.vectors))]

    def add_block(self, block: Expr) -> None:
        if (dot := self._weights.dot) is None:
            self._add_floats(block)
            return
        k, weights, it = self._k, self._weights, self._format
        totals = self._integer_sums(block, dot)
        scales = functools.cache(functools.partial(weights.of_block, "scales", block))
        zeros = functools.cache(
            lambda n: k.let(weights.of_block("zeros", block, n) - centre(it, dot))
        )
        steps, sums = (self._row_loader(x, block) for x in ("scale", "sum"))
        for row, registers in enumerate(self.sums):
            step, own = steps(row, 0, 1), sums(row, 0, 1) if it.zero_points else None
            for vector, register in enumerate(registers):
                real = totals[row, vector].astype("float32")
                real = real if own is None else real - zeros(vector) * own
                k.assign(register, real * (scales(vector) * step) + register.value)

    def _add_floats(self, block: Expr) -> None:
        k, it, weights, lanes = self._k, self._format, self._weights, self._row_lanes
        load = weights.loader(block)
        for step in k.range(weights.steps):
            operands = [load(step, vector) for vector in range(weights.vectors)]
            values = self._row_loader("values", block, step * it.per_word, lanes)
            for n in range(it.per_word):
                right = [k.let(x[n]) for x in operands]
                for row, vector in self._places:
                    register, left = self.sums[row][vector], values(row, n, weights.lanes)
                    k.assign(register, left * right[vector] + register.value)

    def _row_loader(self, name: str, block: Expr, origin: Expr = 0, count: int = 1) -> Pick:
        """For a part of a block, from `origin`. One load brings `count`, unless rows are woven."""
        k, rows = self._k, self._rows

        @functools.cache
        def loaded(row: int, n: int, lanes: int) -> Node:
            return rows.load(k, name, (self._first_row + row, block, origin + n), lanes)

        if rows.woven > 1:
            return lambda row, n, lanes: k.shuffle([loaded(0, n, rows.woven)], [row] * lanes)
        return lambda row, n, lanes: k.shuffle(
            [loaded(row, n - n % count, count)], [n % count] * lanes
        )

    def _integer_sums(self, block: Expr, dot: Dot) -> dict[tuple[int, int], Node]:
        k, it, weights = self._k, self._format, self._weights
        if dot.rows > 1:
            return self._paired_sums(block, dot)
        first = self._starts(block)
        totals = {place: k.register(first(place[0])) for place in self._places}
        for runs, values in self._runs(block, dot):
            # Accumulators of 16 bits take a byte's two nibbles in turn.
            for nibble in range(2 if dot.widen and it.bits == 8 else 1):
                zero = constant(0, "int16", weights.lanes * dot.narrow_lanes)
                sums = {x: k.register(zero) for x in totals} if dot.widen else totals
                for n, operands in enumerate(runs(nibble)):
                    for row, vector in self._places:
                        word = values(row, n, weights.lanes if dot.arch else 1)
                        register = sums[row, vector]
                        k.assign(register, dot.add(register.value, word, operands[vector]))
                for place, total in totals.items() if dot.widen else ():
                    assert dot.widen
                    k.assign(total, total.value + (dot.widen(k, sums[place].value) << 4 * nibble))
        return {place: total.value for place, total in totals.items()}

    def _paired_sums(self, block: Expr, dot: Dot) -> dict[tuple[int, int], Node]:
        """An instruction takes 8 steps of 2 rows and 2 columns."""
        k, zero = self._k, constant(0, "int32", 4)
        sums: dict[tuple[int, int, int], Register] = {
            (row, vector, half): k.register(zero)
            for row, vector in self._places
            for half in range(0 if row % 2 else 2)
        }
        for runs, values in self._runs(block, dot):
            each = runs(0)
            for n, (low, high) in enumerate(zip(each, each, strict=True)):
                for (row, vector, half), register in sums.items():
                    words = [values(row + x, 2 * n + y, 4) for x in (0, 1) for y in (0, 1)]
                    lanes = [x.value[0] + 4 * (number // 2) for number, x in enumerate(words)]
                    left = k.shuffle([words[0].args[0], words[2].args[0]], lanes)
                    picks = [2 * half + x for x in (0, 4, 1, 5)]
                    right = k.shuffle([low[vector], high[vector]], picks)
                    k.assign(register, dot.add(register.value, left, right))

        first = self._starts(block)

        def total(row: int, vector: int) -> Node:
            halves = [sums[row - row % 2, vector, half].value for half in (0, 1)]
            return k.shuffle(halves, [row % 2 * 2 + x for x in (0, 1, 4, 5)]) + first(row)

        return {place: total(*place) for place in self._places}

    def _starts(self, block: Expr) -> Callable[[int], Node]:
        """What each row's integer sums start from: with no zero points, the middle's part."""
        lanes = self._weights.lanes
        if self._format.zero_points:
            return lambda _: constant(0, "int32", lanes)
        sums = self._row_loader("sum", block)
        return lambda row: sums(row, 0, lanes)

    def _runs(
        self, block: Expr, dot: Dot
    ) -> Iterator[tuple[Callable[[int], Iterator[list[Node]]], Pick]]:
        """Loop over a block's runs. Each gives its words of weights, in order, and the rows'."""
        k, it, weights = self._k, self._format, self._weights
        terms, load = min(it.block, NARROW_TERMS), weights.loader(block)
        steps = terms // it.per_word
        for run in k.range(it.block // terms):

            def words(nibble: int, first: Expr = run * steps) -> Iterator[list[Node]]:
                for step in range(steps):
                    operands = [load(first + step, vector) for vector in range(weights.vectors)]
                    for n in (0, 1) if it.bits == 4 else (nibble,):
                        yield [k.let(x[n]) for x in operands]

            yield words, self._row_loader("values", block, run * terms // WORD, dot.row_words)
