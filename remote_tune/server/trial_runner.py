"""One trial on one device: verify each Program, then time those that are right, in turns."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from remote_tune.program.program import Buffer, Program, Role
from remote_tune.program.trial import Measurement, Outcome, Timing, Trial
from remote_tune.server import verification
from remote_tune.server.backend import (
    BUILDING,
    RUNNING,
    Announce,
    Backend,
    Bytes,
    Executable,
    Memory,
    ProgramFailure,
)

STEADY_SPREAD = 0.03
LONG_RUN_MS = 20.0  # cold caches do not explain a first run that is this slow


@dataclass
class Entrant:
    executable: Executable
    in_place: list[tuple[Memory, Bytes]]
    samples_ms: list[float]

    def sample(self) -> float:
        """Each run starts from the same values: a sort is quicker on what it has sorted."""
        for memory, given in self.in_place:
            with memory.mapped() as guarded:
                verification.contents(guarded)[:] = given
        return self.executable.sample()

    def is_settled(self, timing: Timing) -> bool:
        samples = self.samples_ms
        if samples and 0 < timing.cutoff_ms < min(samples):
            return len(samples) > 1 or samples[0] > LONG_RUN_MS
        if len(samples) < timing.min_samples:
            return False
        if not 1 < len(samples) < timing.max_samples:
            return True
        middle = statistics.median(samples)
        return statistics.median(abs(x - middle) for x in samples) <= STEADY_SPREAD * middle / 2


class TrialRunner:
    def __init__(
        self, backend: Backend, trial: Trial, blobs: Mapping[str, Path], announce: Announce
    ) -> None:
        self._backend, self._trial, self._blobs, self._announce = backend, trial, blobs, announce
        self._shared: dict[Buffer, Memory] = {}
        self.outputs: dict[str, bytes] = {}

    def measure(self) -> tuple[Measurement, ...]:
        failures: dict[int, Measurement] = {}
        entrants: dict[int, Entrant] = {}
        with contextlib.ExitStack() as stack:
            for index, program in enumerate(self._trial.programs):
                try:
                    entrants[index] = self._verified(program, stack, keep_outputs=index == 0)
                except ProgramFailure as failure:
                    failures[index] = failure.measurement
            self._sample(list(entrants.values()))
            return tuple(
                failures.get(index) or self._success(entrants[index])
                for index in range(len(self._trial.programs))
            )

    def _verified(
        self, program: Program, stack: contextlib.ExitStack, keep_outputs: bool
    ) -> Entrant:
        trial = self._trial
        self._announce(BUILDING)
        buffers = [b for b in program.buffers if b.role not in (Role.LOCAL, Role.SCALAR)]
        inputs = {tensor.name: self._blobs[tensor.digest] for tensor in trial.inputs}
        given = {b.name: verification.read_blob(inputs[b.name], b) for b in buffers if b.is_given}
        memory = {buffer.name: self._memory(buffer) for buffer in buffers}
        for index, buffer in enumerate(buffers):
            with memory[buffer.name].mapped() as guarded:
                verification.fill(guarded, index, given.get(buffer.name))

        executable = self._backend.load(program, memory, trial, self._announce)
        stack.callback(executable.close)
        first_ms = executable.first_run()

        self._announce(BUILDING)
        checks = {check.name: check for check in trial.checks}
        if unknown := {*checks, *trial.fetch} - set(memory):
            raise ValueError(f"the program has no buffer named {min(unknown)}")
        for index, buffer in enumerate(buffers):
            with memory[buffer.name].mapped() as guarded:
                verification.check_untouched(guarded, index, buffer, given.get(buffer.name))
                actual = verification.contents(guarded)
                if check := checks.get(buffer.name):
                    expected = verification.read_blob(self._blobs[check.digest], buffer)
                    verification.check_values(actual, expected, buffer, check)
                if keep_outputs and buffer.name in trial.fetch:
                    self.outputs[buffer.name] = actual.tobytes()
        hopeless = first_ms > max(LONG_RUN_MS, trial.timing.cutoff_ms or math.inf)
        in_place = [(memory[b.name], given[b.name]) for b in buffers if b.role is Role.INOUT]
        samples = [first_ms] if hopeless or not trial.timing.min_samples else []
        return Entrant(executable, in_place, samples)

    def _memory(self, buffer: Buffer) -> Memory:
        if buffer.role is Role.SCRATCH:
            return self._backend.allocate(buffer.nbytes)
        if buffer not in self._shared:
            self._shared[buffer] = self._backend.allocate(buffer.nbytes)
        return self._shared[buffer]

    def _sample(self, entrants: list[Entrant]) -> None:
        timing = self._trial.timing
        deadline = time.monotonic() + timing.budget_s * len(entrants)
        while not all(entrant.is_settled(timing) for entrant in entrants):
            if time.monotonic() > deadline and len(entrants[0].samples_ms) >= timing.min_samples:
                return
            for entrant in entrants:
                self._announce(RUNNING)
                if len(entrants) > 1 and min(entrant.samples_ms, default=0) < LONG_RUN_MS:
                    entrant.sample()  # refills the caches that the others emptied
                entrant.samples_ms.append(entrant.sample())

    def _success(self, entrant: Entrant) -> Measurement:
        reports = entrant.executable.reports(self._trial.by_launch)
        return Measurement(Outcome.OK, samples_ms=tuple(entrant.samples_ms), launches=reports)
