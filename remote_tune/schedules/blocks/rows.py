"""A product's left operand as its tiles read it: in whole blocks, and in int8 if it may be."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import WORD, Tensor
from remote_tune.expressions.formulas import Formula, read
from remote_tune.expressions.functions import absolute, maximum
from remote_tune.expressions.nodes import Expr, bitcast, constant, select
from remote_tune.expressions.requantizing import Steps, requantize
from remote_tune.schedules import loops
from remote_tune.schedules.blocks.dots import Dot
from remote_tune.schedules.limits import Limits
from remote_tune.workloads.blocks import ACTIVATION_STEPS, BlockFormat, BlockMatmul

RUN = 8  # elements that are rounded together
LEAST_PEAK = 1e-36  # of a block. 127 over less would overflow

Allocate = Callable[[str, int, str], Tensor]  # takes a hint, a size and a type


@dataclass(frozen=True)
class Rows:
    """`values` has floats; or words of int8, and then each block has a scale and a sum."""

    values: Tensor
    scales: Tensor | None = None
    # With zero points, of the block's integers. With none, times minus the weights' middle.
    sums: Tensor | None = None

    @classmethod
    def allocated(cls, allocate: Allocate, it: BlockFormat, blocks: int, dot: Dot | None) -> "Rows":
        if dot is None:
            return cls(allocate("rounded", blocks * it.block, "float32"))
        return cls(
            allocate("words", blocks * it.block // WORD, "int32"),
            allocate("steps", blocks, "float32"),
            allocate("sums", blocks, "float32" if it.zero_points else "int32"),
        )


def live_rows(x: Tensor) -> Expr:
    """How many of a tensor's rows a run needs, counted from the first to the last that it has."""
    for axis, size in enumerate(x.shape[:-1]):
        if size > 1:
            return x.extents[axis] * math.prod(x.shape[axis + 1 : -1])
    return 1


def in_whole_blocks(
    builder: ProgramBuilder, limits: Limits, workload: BlockMatmul, a: Tensor
) -> Tensor:
    """The operand itself, unless its last block is short or it is not float32."""
    depth = workload.depth
    shape = (*a.shape[:-1], depth + -depth % workload.format.block)
    if (shape, "float32") == (a.shape, a.dtype):
        return a
    target = builder.scratch("rows", shape, "float32").counted((*a.extents[:-1], shape[-1]))
    formula = Formula.of(shape, lambda *i: select(i[-1] < depth, read(a, i).astype("float32"), 0))
    loops.emit(builder, limits, "rows", formula, target)
    return target


def round_block(
    k: KernelWriter,
    limits: Limits,
    it: BlockFormat,
    dot: Dot | None,
    source: tuple[Tensor, Expr],
    target: tuple[Rows, Expr],
) -> None:
    """Round one block. The source and the target each come with its number there."""
    (a, number), (rows, place), lanes = source, target, RUN if limits.cpu else WORD
    peaks = k.register(k.constant(0, lanes))
    for step in k.range(it.block // lanes):
        k.assign(
            peaks,
            maximum(absolute(k.load(a, number * it.block + step * lanes, lanes)), peaks.value),
        )
    peak = k.let(maximum(k.folded("max", peaks.value), LEAST_PEAK))
    inverse = k.let(k.exact("div", k.constant(ACTIVATION_STEPS), peak))
    scale, total = k.let(peak * (1 / ACTIVATION_STEPS)), k.register(constant(0, "int32", lanes))
    for run in k.range(it.block // RUN):
        parts = []
        for first in range(0, RUN, lanes):
            real = k.load(a, number * it.block + run * RUN + first, lanes) * inverse
            parts.append(k.let(requantize(real, "int8", Steps(0, -128, 127, is_small=True))))
            if dot is None:
                index = place * it.block + run * RUN + first
                k.store(rows.values, index, parts[-1].astype("float32") * scale)
            k.assign(total, total.value + parts[-1].astype("int32"))
        if dot is not None:
            # A word's low nibbles are its even steps, and its high ones the odd.
            order = [*range(0, RUN, 2), *range(1, RUN, 2)] if it.bits == 4 else range(RUN)
            index = (place * it.block + run * RUN) // WORD
            k.store(rows.values, index, bitcast(k.shuffle(parts, order)))
    if dot and rows.scales and rows.sums:
        factor = 1 if it.zero_points else centre(it, dot) - it.middle
        k.store(rows.scales, place, scale)
        k.store(rows.sums, place, k.folded("add", total.value) * factor)


def centre(it: BlockFormat, dot: Dot) -> int:
    """What is taken from the stored integers, for an instruction that would read them as signed."""
    return it.middle if it.bits == 8 and dot.is_signed and not dot.widen else 0
