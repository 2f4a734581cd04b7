"""What becomes of a finished vector of sums: any element-wise expression, and then a store."""

import math
from collections.abc import Iterator, Sequence

from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.lanes import Vectoriser, lane
from remote_tune.compiler.tensor import Tensor, pieces
from remote_tune.expressions import addressing, rewriting
from remote_tune.expressions.formulas import Formula, axes_of, clamp, read, unravel
from remote_tune.expressions.functions import maximum, minimum
from remote_tune.expressions.nodes import Expr, Node, cast, make, splat
from remote_tune.expressions.requantizing import Steps, requantize
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Tensors
from remote_tune.workloads.base import ACTIVATIONS, Operator


class Epilogue:
    """Templates address it as if the target were dense, and also say which column they are at.

    A column is a place on the last axis. It matters only if the formula or the target needs it.
    """

    def __init__(
        self,
        target: Tensor,
        bias: Tensor | None = None,  # sums start from it, so `store` does not add it
        formula: Formula | None = None,
        sums: Tensor | None = None,  # what the formula reads them as
    ) -> None:
        self.bias, self._target = bias, target
        self._sum = body = make("sum_of_products", sums.dtype if sums else target.dtype, 1)
        axes = axes_of(target.shape)
        if formula:
            body = rewriting.replace(formula.body, {read(sums, axes): self._sum})
        self._has_formula = body is not self._sum
        along, stepping = axes[-1] if axes else None, [x for x in axes if isinstance(x, Node)]
        roots = [addressing.addressed(x, along) for x in (body, read(target, axes))]
        self._roots, self._axes = addressing.merged(roots, stepping)
        self._columns = 1
        if len(self._axes) > 1 and isinstance(along, Node):
            self._roots, self._axes = addressing.merged(roots, stepping[:-1])
            self._along, self._columns = along, target.shape[-1]

    @classmethod
    def of(cls, workload: Operator, limits: Limits, tensors: Tensors) -> "Epilogue":
        target, bias = tensors["output"], tensors.get("bias")
        if tensors.formula:
            return cls(target, bias, tensors.formula, tensors["sums"])
        sums = Tensor.dense("sums", "sums", limits.dtype, target.shape)

        def element(*i: Expr) -> Expr:
            value = read(sums, i)
            if workload.scale:
                real = value.astype("float32") * workload.scale
                value = requantize(real, "int8", Steps(0, -128, 127))
            if workload.scale and workload.residual:
                both = value.astype("int16") + cast(read(tensors["residual"], i), "int16")
                value = clamp(both, -128, 127).astype("int8")
            elif workload.residual:
                value = value + cast(read(tensors["residual"], i), value.dtype)
            if ends := ACTIVATIONS[workload.activation]:
                value = maximum(value, ends[0])
                return minimum(value, ends[1]) if ends[1] < math.inf else value
            return value

        return cls(target, bias, Formula.of(target.shape, element), sums)

    def initial(self, k: KernelWriter, index: Expr, lanes: int, valid: int, stride: int) -> Expr:
        if self.bias is None:
            return k.constant(0, lanes)
        if stride == 0:
            return splat(k.load(self.bias, index), lanes)
        return k.gather(self.bias, index, lanes, valid, stride)

    def store(
        self, k: KernelWriter, index: Expr, value: Expr, valid: int, column: Expr = 0
    ) -> None:
        """The first `valid` lanes, to consecutive places."""
        value, is_flat = k.let(value), len(self._axes) <= 1 and self._columns == 1
        for start, lanes in pieces(min(valid, value.lanes), value.lanes):
            part, extents = k.shuffle([value], range(start, start + lanes)), self._extents
            if is_flat:
                here = dict.fromkeys(self._axes, index + start + lane(lanes))
            else:
                row = (index - column * (self._columns > 1)) // self._columns
                here = dict(zip(self._axes, unravel(row, extents), strict=True))
                if self._columns > 1:
                    here[self._along] = column + start + lane(lanes)
            body, place = (rewriting.substitute(root, here) for root in self._roots)
            if self._has_formula:
                code = Vectoriser(k, lanes, {self._sum: cast(part, self._sum.dtype)})
                part = code.vector(body, body.dtype, lanes)
            k.store(self._target, rewriting.substitute(place.args[0], {lane(lanes): 0}), part)

    @property
    def _extents(self) -> list[int]:
        return [axis.high + 1 for axis in self._axes]

    def store_rows(
        self,
        k: KernelWriter,
        index: Expr,
        rows: Sequence[Expr],
        valid: int,
        row_stride: int,
        lane_stride: int,
        column: Expr = 0,
    ) -> None:
        """A block of vectors, as wide stores along whichever of its axes is contiguous."""
        if lane_stride == 1:
            for number, row in enumerate(rows):
                self.store(k, index + number * row_stride, row, valid, column)
            return
        for start, count in pieces(len(rows), 4 if row_stride == 1 else 1):
            block = [k.let(row) for row in rows[start : start + count]]
            for n, vector in zip(range(valid), _columns(k, block), strict=False):
                self.store(k, index + (start * row_stride + n * lane_stride), vector, count)


def _columns(k: KernelWriter, rows: list[Expr]) -> Iterator[Expr]:
    """The transpose of 1, 2 or 4 vectors."""
    lanes, count = rows[0].lanes, len(rows)
    if not k.device.cpu or lanes % 4 or count == 1:
        for n in range(lanes):
            yield k.shuffle(rows, range(n, lanes * count, lanes))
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
    for n in range(lanes):
        vector, start = divmod(n % 4 * count, 4)
        start += n // 4 * 4
        yield k.shuffle([mixed[vector]], range(start, start + count))
