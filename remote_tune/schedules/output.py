"""Storing finished vectors, with the residual and the activation fused in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor, pieces
from remote_tune.expressions.nodes import Expr, splat
from remote_tune.schedules.template import Tensors
from remote_tune.workloads.base import ACTIVATIONS, Operator


@dataclass(frozen=True)
class Output:
    tensor: Tensor
    bias: Tensor | None = None  # sums start from it, so `store` does not add it
    residual: Tensor | None = None
    activation: str = "none"

    @classmethod
    def of(cls, workload: Operator, tensors: Tensors) -> "Output":
        bias, residual = tensors.get("bias"), tensors.get("residual")
        return cls(tensors["output"], bias, residual, workload.activation)

    def initial(self, k: KernelWriter, index: Expr, lanes: int, valid: int, stride: int) -> Expr:
        if self.bias is None:
            return k.constant(0, lanes)
        if stride == 0:
            return splat(k.load(self.bias, index), lanes)
        return k.gather(self.bias, index, lanes, valid, stride)

    def store(self, k: KernelWriter, index: Expr, value: Expr, valid: int) -> None:
        """The first `valid` lanes, to consecutive places."""
        value = k.let(value)
        for start, lanes in pieces(min(valid, value.lanes), value.lanes):
            part = k.shuffle([value], range(start, start + lanes))
            if self.residual:
                part = part + k.load(self.residual, index + start, lanes)
            if limits := ACTIVATIONS[self.activation]:
                part = k.max(part, k.constant(limits[0], lanes))
                if limits[1] < math.inf:
                    part = k.min(part, k.constant(limits[1], lanes))
            k.store(self.tensor, index + start, part)

    def store_rows(
        self,
        k: KernelWriter,
        index: Expr,
        rows: Sequence[Expr],
        valid: int,
        row_stride: int,
        lane_stride: int,
    ) -> None:
        """A block of vectors, as wide stores along whichever of its axes is contiguous."""
        if lane_stride == 1:
            for number, row in enumerate(rows):
                self.store(k, index + number * row_stride, row, valid)
            return
        for start, count in pieces(len(rows), 4 if row_stride == 1 else 1):
            block = [k.let(row) for row in rows[start : start + count]]
            for lane, column in zip(range(valid), _columns(k, block), strict=False):
                self.store(k, index + (start * row_stride + lane * lane_stride), column, count)


def _columns(k: KernelWriter, rows: list[Expr]) -> Iterator[Expr]:
    """The transpose of 1, 2 or 4 vectors."""
    lanes, count = rows[0].lanes, len(rows)
    if not k.device.cpu or lanes % 4 or count == 1:
        for lane in range(lanes):
            yield k.shuffle(rows, range(lane, lanes * count, lanes))
        return

    # Both x86 and Arm interleave within groups of 4 lanes in one instruction. LLVM does not
    # find this form by itself.
    def interleaved(a: Expr, b: Expr, pattern: tuple[int, ...]) -> Expr:
        picks = [at + p % 4 + lanes * (p // 4) for at in range(0, lanes, 4) for p in pattern]
        return k.let(k.shuffle([a, b], picks))

    singles, pairs = ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))
    mixed = [interleaved(rows[0], rows[1], pattern) for pattern in singles]
    if count == 4:
        lower = [interleaved(rows[2], rows[3], pattern) for pattern in singles]
        mixed = [interleaved(a, b, p) for a, b in zip(mixed, lower, strict=True) for p in pairs]
    for lane in range(lanes):
        vector, start = divmod(lane % 4 * count, 4)
        start += lane // 4 * 4
        yield k.shuffle([mixed[vector]], range(start, start + count))
