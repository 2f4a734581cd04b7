"""A product's left operand as its tiles read it: in whole blocks, and in int8 if it may be."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.lanes import lane
from remote_tune.compiler.opencl.groups import GroupWriter
from remote_tune.compiler.tensor import WORD, Tensor
from remote_tune.expressions import addressing, rewriting
from remote_tune.expressions.formulas import Formula, axes_of, read
from remote_tune.expressions.functions import absolute, maximum
from remote_tune.expressions.nodes import Expr, Node, bitcast, constant, select
from remote_tune.expressions.requantizing import Steps, requantize
from remote_tune.schedules import group_reductions, loops
from remote_tune.schedules.blocks.dots import Dot
from remote_tune.schedules.limits import Limits
from remote_tune.workloads.blocks import ACTIVATION_STEPS, BlockFormat, BlockMatmul

RUN = 8  # elements that are rounded together
LEAST_PEAK = 1e-36  # of a block. 127 over less would overflow

Allocate = Callable[[str, int, str], Tensor]  # takes a hint, a size and a type
Row = Callable[[Expr, int], Node]  # gives some lanes of a row, from an element
Place = tuple[Expr, Expr, Expr]  # a row, a block and an element of it


class Part(NamedTuple):
    tensor: Tensor
    pitch: int  # from one block to the next
    start: int
    dtype: str


@dataclass(frozen=True)
class Rows:
    """Each block has floats; or words of int8, a scale and a sum.

    With zero points the sum is of the block's integers. With none, it is that times minus the
    weights' middle. Woven rows have their words side by side, and all parts in one tensor, so that
    one load serves them all, and one pointer.
    """

    parts: Mapping[str, Part]
    blocks: int  # of a row
    woven: int = 1

    @classmethod
    def of_floats(cls, a: Tensor, it: BlockFormat) -> "Rows":
        return cls({"values": Part(a, it.block, 0, "float32")}, a.shape[-1] // it.block)

    @classmethod
    def allocated(
        cls, allocate: Allocate, workload: BlockMatmul, rows: int, dot: Dot | None, woven: int = 1
    ) -> "Rows":
        it, blocks = workload.format, workload.format.blocks(workload.depth)
        count, words = (rows + -rows % woven) * blocks, it.block // WORD
        kinds = {"values": (words, "int32") if dot else (it.block, "float32")}
        if dot:
            kinds |= {"scale": (1, "float32"), "sum": (1, "float32" if it.zero_points else "int32")}
        if woven > 1:
            whole = allocate("woven", count * (words + 2), "int32")
            starts = zip(kinds.items(), (0, words, words + 1), strict=True)
            return cls(
                {x: Part(whole, words + 2, n, y) for (x, (_, y)), n in starts}, blocks, woven
            )
        parts = {x: Part(allocate(x, count * n, y), n, 0, y) for x, (n, y) in kinds.items()}
        return cls(parts, blocks)

    def load(self, k: KernelWriter, name: str, place: Place, lanes: int) -> Node:
        tensor, _, _, dtype = self.parts[name]
        value = k.load(tensor, self._index(name, *place), lanes, tensor.dtype)
        return value if dtype == tensor.dtype else bitcast(value, dtype)

    def store(self, k: KernelWriter, name: str, place: Place, value: Expr) -> None:
        (row, block, first), (tensor, _, _, dtype) = place, self.parts[name]
        if self.woven == 1:
            k.store(tensor, self._index(name, *place), value)
            return
        value = k.let(value.astype(dtype) if dtype == "int32" else bitcast(value.astype(dtype)))
        for n in range(value.lanes):
            k.store(tensor, self._index(name, row, block, first + n), k.shuffle([value], [n]))

    def _index(self, name: str, row: Expr, block: Expr, element: Expr) -> Expr:
        _, pitch, start, _ = self.parts[name]
        own = (row // self.woven * self.blocks + block) * pitch + start + element
        return own * self.woven + row % self.woven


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


def stored_row(k: KernelWriter, a: Tensor, row: Expr) -> Row:
    return lambda element, lanes: k.load(a, row * a.shape[-1] + element, lanes)


def computed_row(k: GroupWriter, formula: Formula, row: Expr) -> Row:
    """A row of a norm. The group works out its reductions now, and no element is stored."""
    (axis,) = axes_of(formula.shape[-1:])
    body = addressing.addressed(formula.at([*k.unravel(row, formula.shape[:-1]), axis]), axis)
    code = group_reductions.reduced_together(k, body, [axis], WORD)
    return lambda element, lanes: k.let(
        code.inside().vector(
            rewriting.substitute(body, {axis: element + lane(lanes)}), "float32", lanes
        )
    )


def round_block(
    k: KernelWriter,
    limits: Limits,
    it: BlockFormat,
    dot: Dot | None,
    source: Row,
    target: tuple[Rows, Expr],
    block: Expr,
) -> None:
    """Round one block of a row. The target comes with that row's number there."""
    (rows, row), lanes = target, RUN if limits.cpu else WORD
    peaks = k.register(k.constant(0, lanes))
    for step in k.range(it.block // lanes):
        size = absolute(source(block * it.block + step * lanes, lanes))
        k.assign(peaks, maximum(size, peaks.value))
    peak = k.let(maximum(k.folded("max", peaks.value), LEAST_PEAK))
    inverse = k.let(k.exact("div", k.constant(ACTIVATION_STEPS), peak))
    scale, total = k.let(peak * (1 / ACTIVATION_STEPS)), k.register(constant(0, "int32", lanes))
    for run in k.range(it.block // RUN):
        parts = []
        for first in range(0, RUN, lanes):
            real = source(block * it.block + run * RUN + first, lanes) * inverse
            parts.append(k.let(requantize(real, "int8", Steps(0, -128, 127, is_small=True))))
            if dot is None:
                place = row, block, run * RUN + first
                rows.store(k, "values", place, parts[-1].astype("float32") * scale)
            k.assign(total, total.value + parts[-1].astype("int32"))
        if dot is not None:
            # A word's low nibbles are its even steps, and its high ones the odd.
            order = [*range(0, RUN, 2), *range(1, RUN, 2)] if it.bits == 4 else range(RUN)
            place = row, block, run * RUN // WORD
            rows.store(k, "values", place, bitcast(k.shuffle(parts, order)))
    if dot:
        factor = 1 if it.zero_points else centre(it, dot) - it.middle
        rows.store(k, "scale", (row, block, 0), scale)
        rows.store(k, "sum", (row, block, 0), k.folded("add", total.value) * factor)


def centre(it: BlockFormat, dot: Dot) -> int:
    """What is taken from the stored integers, for an instruction that would read them as signed."""
    return it.middle if it.bits == 8 and dot.is_signed and not dot.widen else 0
