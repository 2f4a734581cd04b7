"""What a model's own runtime makes of it, whole or in pieces, and how far rounding moves that."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from remote_tune.checking.allowances import MASK, gaps_between, largest
from remote_tune.checking.pieces import FileGraph, Piece
from remote_tune.checking.process import CannotRun, Hung, Rejected, RemoteFile
from remote_tune.workloads.base import Array

Arrays = Mapping[str, Array]
Run = Callable[[Arrays], Arrays]
# The inputs of the runs since a reset, if the runtime keeps a state of its own. Otherwise None.
History = tuple[Arrays, ...] | None

NUDGE = 1e-5  # of each value: about what rounding adds up to in a deep model
NUDGES = 3
NUDGE_FACTOR = 8  # so few nudges seldom show the most that one can do
LEAST_NUDGED_INTEGER = 1 << 20  # a smaller one may be an index


class Reference:
    """With `draws`, the runtime is given the values of those random tensors.

    With `is_part`, the inputs are not the file's own, and so it is never run whole. The tensors in
    `last_token` are cut to their last row.
    """

    def __init__(
        self,
        file: RemoteFile,
        outputs: Sequence[str],
        draws: Sequence[str] = (),
        is_part: bool = False,
        last_token: Sequence[str] = (),
    ) -> None:
        self._last_token = last_token
        self.file, self.runtime, self._outputs = file, file.runtime, outputs
        self._draws, self._is_part = draws, is_part or bool(draws)
        self._run: Callable[[Arrays, History], Arrays] | None = None

    @cached_property
    def graph(self) -> FileGraph:
        return FileGraph(self.file.call("operators"))

    def run(self, inputs: Arrays, history: History = None) -> Arrays:
        """The whole model, on one instance of the runtime for all calls. Raises CannotRun."""
        if self._run:
            return self._run(inputs, history)
        refusals = []
        for kernels in dict.fromkeys([self.runtime.usual_kernels, *self.runtime.kernel_sets]):
            try:
                return self._first_run(inputs, history, kernels)
            except CannotRun as reason:
                refusals.append(reason)
                if isinstance(reason, Hung):
                    break
        raise next((x for x in refusals if isinstance(x, Rejected)), refusals[0])

    def _first_run(self, inputs: Arrays, history: History, kernels: str) -> Arrays:
        """Run the untouched file. A model that was cut short is run only as far as the cut."""

        def run(given: Arrays, earlier: History) -> Arrays:
            return self._shortened(self.file.call("run", given, kernels, earlier))

        refusal = None
        try:
            if not self._is_part and (theirs := run(inputs, history)).keys() >= {*self._outputs}:
                self._run = run
                return theirs
        except CannotRun as reason:
            refusal = reason
        piece = self.graph.piece([x for x in self._outputs if x not in self._draws], inputs)
        if refusal and len(piece.positions) == len(self.graph.operators):
            raise refusal

        def run_part(given: Arrays, _: History) -> Arrays:
            computed = self.run_piece(piece, kernels, given) if piece.outputs else {}
            return {**computed, **{x: given[x] for x in self._outputs if x in self._draws}}

        theirs = run_part(inputs, history)
        self._run = run_part
        return theirs

    def run_piece(self, piece: Piece, kernels: str, known: Arrays) -> Arrays:
        given = {name: known[name] for name in piece.inputs}
        return self._shortened(self.file.call("run_piece", piece, given, kernels))

    def _shortened(self, results: Arrays) -> Arrays:
        return {n: x[..., -1:, :] if n in self._last_token else x for n, x in results.items()}

    def time_ms(self, piece: Piece, known: Arrays) -> float:
        """Time a piece with the runtime's usual kernels, on one thread."""
        given = {name: known[name] for name in piece.inputs}
        return self.file.call("time_ms", piece, given, self.runtime.usual_kernels)

    def standalone(self, known: Arrays) -> tuple[bytes, list[str], list[str]]:
        """Return one file that gives the outputs, and the names of its inputs and its outputs."""
        piece = self.graph.piece(self._outputs, known)
        return self.file.call("standalone", piece, {name: known[name] for name in piece.inputs})


def scatter(run: Run, inputs: Arrays, results: Arrays, fixed: Arrays) -> dict[str, Array]:
    """How far each of the runtime's own floats may move when its inputs are rounded otherwise.

    The inputs in `fixed` keep their values. If none is left to nudge, a millionth of a result's
    largest value stands in for each move.
    """
    rng = np.random.default_rng(0)
    floats = {name: x for name, x in results.items() if x.dtype.kind == "f"}
    moves = {name: np.zeros(x.shape) for name, x in floats.items()}
    for _ in range(NUDGES):
        nudged = {name: x if name in fixed else _nudged(rng, x) for name, x in inputs.items()}
        if all(np.array_equal(x, inputs[name]) for name, x in nudged.items()):
            moves = {name: moves[name] + 1e-6 * largest(x) for name, x in floats.items()}
            break
        with contextlib.suppress(CannotRun):
            others = run(nudged)
            for name in (name for name, x in floats.items() if x.shape == others[name].shape):
                gaps = gaps_between(others[name], floats[name])
                moves[name] = np.maximum(moves[name], np.where(gaps < MASK, gaps, 0))
    return {name: NUDGE_FACTOR * x for name, x in moves.items()}


def _nudged(rng: np.random.Generator, x: Array) -> Array:
    """Move values towards zero, so that a value stays within its range."""
    if x.dtype.kind != "f" and x.itemsize < 4:
        return x
    shares = NUDGE * rng.random(x.shape, np.float32)
    if x.dtype.kind == "f":
        return np.asarray(x * (1 - shares), x.dtype)
    is_large = np.abs(x.astype(float)) > LEAST_NUDGED_INTEGER
    return np.asarray(x - (x * shares * is_large).astype(x.dtype))
