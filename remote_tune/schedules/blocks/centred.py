"""A tile for SDOT that finishes a block in two instructions, where others take four or five.

An Arm core's dot products share two pipes with every move and conversion. So a sum starts from
the bits of a large float, read from memory, and its own bits are then that float plus the sum. One
fused multiply-add scales it and takes the large part away. That is exact for a float16 scale.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from remote_tune.compiler.cpu.intrinsics import call
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.nodes import Expr, Node, bitcast, constant
from remote_tune.schedules.blocks.dots import Dot
from remote_tune.schedules.blocks.tile import BlockTile, Weights
from remote_tune.workloads.blocks import BlockFormat

LARGE = 1.5 * 2**23  # no sum reaches 2^22, so steps stay 1
EACH_BYTE = 0x01010101


def can_centre(it: BlockFormat, dot: Dot | None) -> bool:
    """Whether a weight less its zero point fits int8, and its scale times LARGE fits float32."""
    fits = not it.zero_points or (it.bits, it.zero_points) == (4, "uint8")
    return bool(dot and dot.name == "SDOT") and fits and it.scale_dtype == "float16"


@dataclass(frozen=True)
class CentredWeights(Weights):
    """Unpacked, they have had their zero points taken away."""

    terms: Tensor | None = None  # LARGE; and then each block's scales, and those times -LARGE

    def unpacking(self) -> Self:
        k, it = self.k, self.workload.format
        blocks = it.blocks(self.workload.depth)
        terms = k.private("terms", (1 + 2 * blocks * self.vectors) * self.lanes)
        k.store(terms, 0, constant(LARGE, "float32", self.lanes))
        for block in k.range(blocks):
            for vector in range(self.vectors):
                scale = self.of_block("scales", block, vector)
                k.store(terms, self.term_at(block, vector, 0), scale)
                k.store(terms, self.term_at(block, vector, 1), scale * -LARGE)
        return replace(super().unpacking(), terms=terms)

    def term_at(self, block: Expr, vector: int, number: int) -> Expr:
        return (1 + (block * self.vectors + vector) * 2 + number) * self.lanes

    def for_panel(self, block: Expr, vector: int) -> Callable[[Node], Node]:
        it = self.workload.format
        if it.bits == 8:  # the loader has centred them
            return lambda word: word
        zero = constant(it.middle, "int32", self.lanes)
        zero = self.of_block("zeros", block, vector, "int32") if it.zero_points else zero
        zeros = self.k.let(bitcast(zero * EACH_BYTE, "int8"))
        return lambda word: bitcast(bitcast(word, "int8") - zeros)


class CentredTile(BlockTile):
    _weights: CentredWeights

    def add_block(self, block: Expr) -> None:
        k, weights = self._k, self._weights
        assert weights.dot and weights.terms
        totals, steps = self._integer_sums(block, weights.dot), self._row_loader("scale", block)
        term = functools.partial(k.load, weights.terms, lanes=weights.lanes)
        scales = [term(weights.term_at(block, n, 0)) for n in range(weights.vectors)]
        for row, registers in enumerate(self.sums):
            for vector, register in enumerate(registers):
                shift = term(weights.term_at(block, vector, 1), again=True)
                parts = bitcast(totals[row, vector], "float32"), scales[vector], shift
                real = call("fma", "float32", weights.lanes, *parts)
                k.assign(register, real * steps(row, 0, weights.lanes) + register.value)

    def _starts(self, block: Expr) -> Callable[[int], Node]:
        terms, lanes = self._weights.terms, self._weights.lanes
        assert terms
        return lambda _: bitcast(self._k.load(terms, 0, lanes, again=True))
