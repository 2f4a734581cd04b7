"""Operator by operator: the runtime's own copy of each is given our values of its inputs.

So rounding cannot build up from layer to layer, and each can be held to its own.
"""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from remote_tune.checking import kinds
from remote_tune.checking.allowances import Allowance, difference, error, largest
from remote_tune.checking.cases import Case, Execute, Mismatch, Undefined
from remote_tune.checking.pieces import FileOperator, Piece
from remote_tune.checking.process import CannotRun
from remote_tune.checking.reference import Arrays, Reference, scatter
from remote_tune.devices.device import Device
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.model import Model
from remote_tune.program.program import Role
from remote_tune.schedules.limits import Target
from remote_tune.schedules.sums import float16_sum
from remote_tune.workloads.base import Array

FLOAT = 1e-4
HALF = 5e-3
HALF_ROUNDING = 2.0**-11
HALF_LIMIT = 65504 / 16  # a sum's parts may overflow where its result does not
# A sum can cancel to nothing, and still carry its terms' rounding.
FLOOR = 1e-6  # of the largest input
LARGEST_TERM = 100.0  # a larger input may be a mask
MOST_BYTES = 256 << 20  # fetched in one run


class OperatorCheck:
    def __init__(self, model: Model, reference: Reference, device: Device, execute: Execute):
        self._model, self._reference, self._graph = model, reference, reference.graph
        self._device, self._execute = device, execute
        self.computed = {
            name
            for name, value in model.imported.tensors.items()
            if value.data is None and 0 not in value.shape and name in self._graph.makers
        }.difference(model.imported.draws, model.inputs)
        self.exposable = self.computed - self._floats_within_qdq()
        self.agreed: set[FileOperator] = set()
        self.skipped: dict[FileOperator, str] = {}  # and why the runtime cannot run it
        self.overruled: dict[FileOperator, str] = {}  # and how the runtime's kernels differ
        self.error = 0.0  # the largest of any operator

    def _floats_within_qdq(self) -> set[str]:
        """List the floats between a QDQ model's integers, which are nine tenths of its bytes."""
        operators = self._graph.operators
        needed = {name for x in operators if x.kind != kinds.QUANTIZE for name in x.inputs}
        made = {name for x in operators if x.kind == kinds.DEQUANTIZE for name in x.outputs}
        read = {x.inputs[0] for x in operators if x.kind == kinds.QUANTIZE}
        return made | (read - needed)

    def check(self, case: Case, names: Collection[str]) -> tuple[Arrays, bool]:
        """Raise Mismatch at the first of these tensors, or of the outputs, that differs.

        Returns the outputs of the model that exposed them, and whether one run exposed all.
        """
        imported = self._model.imported
        ends, states = case.ours, (state.next_name for state in imported.graph.states)
        known = {*case.inputs, *self.computed.intersection([*names, *ends, *states])}
        wanted = {*known, *ends}.difference(imported.draws, imported.inputs)
        batches = list(self._batches(case, self._graph.pieces(wanted, known)))
        ours: Arrays = {}
        for batch in batches or [[]]:
            ours = self._execute(self._exposed_by(batch), case.inputs)
            values = {**ours, **case.inputs}
            for piece in batch:
                self._compare(case, piece, values)
        return {name: ours[name] for name in ends}, len(batches) <= 1

    def nbytes(self, case: Case, names: Iterable[str]) -> int:
        """Count the bytes that exposing some tensors fetches, in the case's entry point."""
        ends, tensors = self._model.entry_for(case.inputs).ends, self._model.imported.tensors
        return sum(ends.bounded(tensors[name]).buffer(Role.OUTPUT).nbytes for name in names)

    def _exposed_by(self, pieces: Sequence[Piece]) -> set[str]:
        return self.computed & {name for x in pieces for name in (*x.inputs, *x.outputs)}

    def _batches(self, case: Case, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
        """A board has no room for all of a large model's tensors at once."""
        room = min(MOST_BYTES, self._device.memory_bytes / 8)
        batch: list[Piece] = []
        exposed: dict[str, int] = {}
        for piece in pieces:
            sizes = {name: self.nbytes(case, [name]) for name in self._exposed_by([piece])}
            if batch and sum((exposed | sizes).values()) > room:
                yield batch
                batch, exposed = [], {}
            batch.append(piece)
            exposed |= sizes
        if batch:
            yield batch

    def _compare(self, case: Case, piece: Piece, ours: Arrays) -> None:
        every = [self._graph.operators[position] for position in piece.positions]
        every = [x for x in every if x is every[-1] or not self.computed.isdisjoint(x.outputs)]
        working = [x for x in every if x.kind not in (kinds.QUANTIZE, kinds.DEQUANTIZE)]
        *before, last = working or every
        inputs = {name: ours[name] for name in piece.inputs}
        allowance, runtime = self._allowance([*before, last], inputs), self._reference.runtime
        faults, refusals = [], []
        answers: list[Array] = []
        for kernels in runtime.kernel_sets:
            run = partial(self._reference.run_piece, piece, kernels)
            try:
                theirs = run(inputs)
            except CannotRun as reason:
                refusals.append(str(reason))
                continue

            fault = _first_fault(ours, theirs, allowance)
            # A long recurrence may be chaotic in an extra range, and a rounded input may be a tie.
            if fault and (
                case.extra or (last.kind in kinds.MAY_QUANTIZE and self._model.quantized)
            ):
                fault = _first_fault(ours, theirs, allowance, scatter(run, inputs, theirs, {}))
            if not fault:
                self.agreed.update(every)
                self.error = max(self.error, *(error(ours[n], x) for n, x in theirs.items()))
                return
            faults.append(fault)
            answers += theirs.values()
        if not faults:
            self.skipped[last] = refusals[0]
            return
        with contextlib.suppress(CannotRun):
            defined = self._reference.file.call("arbitrate", piece, inputs)
            if not _first_fault(ours, defined, allowance):
                self.agreed.update(every)
                self.overruled.setdefault(last, faults[0])
                return
        fused = f", fused with {', '.join(x.kind for x in before[-3:])}" if before else ""
        coarse = ". Float16 may be too coarse for it" if self._model.is_halved else ""
        is_undefined = case.is_made_up and self._is_undefined(every, inputs, answers)
        raise (Undefined if is_undefined else Mismatch)(
            f"wrong_result: the first operator that differs from {runtime.title} "
            f"is {last}{fused}: {faults[0]}{coarse}"
        )

    def _is_undefined(
        self, operators: Sequence[FileOperator], inputs: Arrays, answers: Sequence[Array]
    ) -> bool:
        """Runtimes differ among themselves on a NaN, and on a value that its type cannot hold."""
        floats = [x for x in (*inputs.values(), *answers) if x.dtype.kind == "f" and x.size]
        if not all(np.isfinite(x).all() for x in floats):
            return True
        if floats and operators[-1].kind in kinds.CASTS and answers[0].dtype.kind in "iu":
            limits = np.iinfo(answers[0].dtype)
            return any(x.min() <= limits.min - 1.0 or x.max() >= limits.max + 1.0 for x in floats)
        is_half = self._model.is_halved or any(x.dtype == np.float16 for x in floats)
        # A normalisation squares its values.
        limit = HALF_LIMIT if is_half else math.sqrt(np.finfo(np.float32).max)
        return any(largest(x) > limit for x in floats)

    def _allowance(self, operators: Sequence[FileOperator], inputs: Arrays) -> Allowance:
        results = [name for operator in operators for name in operator.outputs]
        tensors = self._model.imported.tensors
        dtypes = {tensors[name].dtype for name in (*inputs, *results) if name in tensors}
        names = [operator.kind for operator in operators]
        rounding = kinds.QUANTIZING | (kinds.MAY_QUANTIZE if self._model.quantized else {})
        relative = max(rounding.get(kind, FLOAT) for kind in names)
        if self._model.is_halved or "float16" in dtypes:
            relative = HALF + HALF_ROUNDING * math.sqrt(self._terms_in_half(results))
        term = max((largest(x) for x in inputs.values() if x.dtype.kind == "f"), default=1)
        allowance = Allowance(relative, FLOOR * min(term, LARGEST_TERM))
        if self._model.quantized:
            steps = sum(kinds.ROUGH.get(kind, 1) for kind in names)
            share = 1.0 if steps > 1 else 0.1 if names[0] in kinds.PRODUCTS else 0.35
            allowance = dataclasses.replace(allowance, steps=steps, share=share)
        if len(operators) > 1:  # a value that one rounds the other way may move far in the next
            return dataclasses.replace(allowance, relative=relative + 10 * FLOAT, outliers=0.02)
        return allowance

    def _terms_in_half(self, results: Collection[str]) -> int:
        """How many terms the layers that give these tensors sum in float16."""
        steps, target = self._model.imported.steps, Target(self._device)
        origins = {step.origin for step in steps if not {*step.outputs}.isdisjoint(results)}
        return sum(
            layer.workload.flops // (2 * math.prod(layer.workload.output_shape))
            for layer in self._model.layers
            if isinstance(layer, TunedLayer)
            and origins.intersection(layer.origins)
            and float16_sum(layer.workload, target) == "float16"
        )


def _first_fault(
    ours: Arrays, theirs: Arrays, allowance: Allowance, moves: Arrays | None = None
) -> str:
    for name, right in theirs.items():
        floor = allowance.floor + (largest(moves[name]) if moves and name in moves else 0)
        if fault := difference(ours[name], right, dataclasses.replace(allowance, floor=floor)):
            return f"{name!r} {fault}"
    return ""
