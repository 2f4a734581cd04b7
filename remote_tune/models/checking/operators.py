"""Operator by operator: the runtime's own copy of each is given our values of its inputs.

So rounding cannot build up from layer to layer, and each can be held to its own.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from remote_tune.devices.device import Device
from remote_tune.errors import Error
from remote_tune.models.checking.allowances import Allowance, difference, error, largest
from remote_tune.models.checking.pieces import FileGraph, FileOperator, Piece
from remote_tune.models.checking.process import CannotRun, RemoteFile
from remote_tune.models.layers import TunedLayer
from remote_tune.models.model import Model
from remote_tune.schedules.limits import Target
from remote_tune.schedules.sums import half_sum
from remote_tune.workloads.base import Array

Arrays = Mapping[str, Array]
Execute = Callable[[Model], Arrays]  # gives its outputs, by the file's names

FLOAT = 1e-4
HALF = 5e-3
HALF_ROUNDING = 2.0**-11
# A sum can cancel to nothing, and still carry its terms' rounding.
FLOOR = 1e-6  # of the largest input
LARGEST_TERM = 100.0  # a larger input may be a mask
# These round once, a sum that is seldom near a tie.
PRODUCTS = {
    *("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"),
    *("QLinearConv", "QLinearMatMul", "QGemm"),
}
# The runtime works these out in fixed point, and rounds several times. In steps.
ROUGH = {
    "HARD_SWISH": 2,
    "LOG_SOFTMAX": 2,
    "RESIZE_BILINEAR": 2,
    "SOFTMAX": 2,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 3,
}
# The runtime gives as many rows as it finds, and we add rows of -1 up to the most possible.
PADDED = {"NonMaxSuppression"}
# These round their floats to int8 inside, where a tie may go either way.
QUANTIZING = {"DynamicQuantizeMatMul": 2e-3}
MOST_BYTES = 256 << 20  # fetched in one run


class Mismatch(Error):
    """Our values are not the runtime's."""


class OperatorCheck:
    def __init__(
        self, model: Model, file: RemoteFile, inputs: Arrays, device: Device, execute: Execute
    ) -> None:
        self._model, self._file, self._inputs = model, file, inputs
        self._device, self._execute = device, execute
        self._graph = FileGraph(file.call("operators"))
        self.computed = {
            name
            for name, value in model.imported.tensors.items()
            if value.data is None and 0 not in value.shape and name in self._graph.makers
        }
        self.agreed: set[FileOperator] = set()
        self.skipped: dict[FileOperator, str] = {}  # and why the runtime cannot run it
        self.is_padded = False
        self.error = 0.0  # the largest of any operator

    def check(self, names: Collection[str]) -> tuple[Arrays, bool]:
        """Raises Mismatch at the first of these tensors, or of the outputs, that differs.

        Returns the outputs of the model that exposed them, and whether one run exposed all.
        """
        ends = self._model.imported.outputs
        padded = (x.outputs[0] for x in self._graph.operators if x.kind in PADDED)
        known = {*self._inputs, *self.computed.intersection([*names, *ends, *padded])}
        batches = list(self._batches(self._graph.pieces({*known, *ends}, known)))
        ours: Arrays = {}
        for batch in batches or [[]]:
            ours = self._execute(self._model.exposing(sorted(self._exposed_by(batch))))
            for piece in batch:
                self._compare(piece, {**ours, **self._inputs})
        return {name: ours[name] for name in ends}, len(batches) <= 1

    def _exposed_by(self, pieces: Sequence[Piece]) -> set[str]:
        return self.computed & {name for x in pieces for name in (*x.inputs, *x.outputs)}

    def _batches(self, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
        """A board has no room for all of a large model's tensors at once."""
        tensors, room = self._model.imported.tensors, min(MOST_BYTES, self._device.memory_bytes / 8)
        batch: list[Piece] = []
        exposed: dict[str, int] = {}
        for piece in pieces:
            sizes = {name: 4 * math.prod(tensors[name].shape) for name in self._exposed_by([piece])}
            if batch and sum((exposed | sizes).values()) > room:
                yield batch
                batch, exposed = [], {}
            batch.append(piece)
            exposed |= sizes
        if batch:
            yield batch

    def _compare(self, piece: Piece, ours: Arrays) -> None:
        operators = [self._graph.operators[position] for position in piece.positions]
        *before, last = [x for x in operators if x is operators[-1] or self.computed & {*x.outputs}]
        inputs = {name: ours[name] for name in piece.inputs}
        allowance, faults, refusals = self._allowance([*before, last], inputs), [], []
        for kernels in self._file.runtime.kernel_sets:
            try:
                theirs = self._file.call("run_piece", piece, inputs, kernels)
            except CannotRun as reason:
                refusals.append(str(reason))
                continue
            pairs = {name: (ours[name], theirs[name]) for name in piece.outputs}
            if last.kind in PADDED:
                self.is_padded = True
                pairs = {n: (a, _padded(b, len(a))) for n, (a, b) in pairs.items()}
            found = [
                f"{n!r} {x}" for n, pair in pairs.items() if (x := difference(*pair, allowance))
            ]
            if not found:
                self.agreed.add(last)
                self.error = max(self.error, *(error(*pair) for pair in pairs.values()))
                return
            faults.append(found[0])
        if not faults:
            self.skipped[last] = refusals[0]
            return
        fused = f", fused with {', '.join(x.kind for x in before[-3:])}" if before else ""
        coarse = ". Float16 may be too coarse for it" * self._model.is_halved
        raise Mismatch(
            f"wrong_result: the first operator that differs from {self._file.runtime.title} "
            f"is {last}{fused}: {faults[0]}{coarse}"
        )

    def _allowance(self, operators: Sequence[FileOperator], inputs: Arrays) -> Allowance:
        results = [name for operator in operators for name in operator.outputs]
        tensors = self._model.imported.tensors
        dtypes = {tensors[name].dtype for name in (*inputs, *results) if name in tensors}
        kinds = [operator.kind for operator in operators]
        relative = max(QUANTIZING.get(kind, FLOAT) for kind in kinds)
        if self._model.is_halved or "float16" in dtypes:
            relative = HALF + HALF_ROUNDING * math.sqrt(self._terms_in_half(results))
        term = max((largest(x) for x in inputs.values() if x.dtype.kind == "f"), default=0)
        allowance = Allowance(relative, FLOOR * min(term, LARGEST_TERM))
        if self._model.quantized:
            steps = sum(ROUGH.get(kind, 1) for kind in kinds)
            share = 1.0 if steps > 1 else 0.1 if kinds[0] in PRODUCTS else 0.35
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
            and half_sum(layer.workload, target) == "float16"
        )


def _padded(values: Array, rows: int) -> Array:
    return np.pad(values, [(0, max(rows - len(values), 0)), (0, 0)], constant_values=-1)
