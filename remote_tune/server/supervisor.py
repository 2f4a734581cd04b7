"""Keeps a healthy worker, and makes sure that a failure is the trial's own."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from remote_tune.devices.device import Board
from remote_tune.devices.mali import mali_of
from remote_tune.errors import Error
from remote_tune.program.trial import Outcome, Result, Trial
from remote_tune.protocol.blobs import Blob
from remote_tune.server import discovery
from remote_tune.server.process import Outputs, WorkerLost, WorkerProcess

START_LIMIT_S = 300.0  # probing runs the driver's compiler
MAX_GROWTH_BYTES = 384 << 20  # drivers leak a little with every program
DRIVER_FAILED = "the OpenCL driver failed"


class Supervisor:
    def __init__(self, root: Path, simulate: str, max_memory_bytes: int) -> None:
        self._settings: dict[str, object] = {
            "root": str(root),
            "simulate": simulate,
            "opencl": True,
        }
        self._max_memory_bytes = max_memory_bytes
        self._closed = self._resting = self._ready = self._used = False
        self._last_failure = ""
        self.environment: dict[str, str] = {}
        self.board = self._discover(root)

    def run(self, trial: Trial, blobs: Mapping[str, Blob]) -> tuple[Result, Outputs]:
        """Raises Error if no worker can be started."""
        result, outputs, doubtful = self._attempt(trial, blobs)
        if doubtful:
            result, outputs, _ = self._attempt(trial, blobs)
        return result, outputs

    def rest(self) -> None:
        """Give the driver's memory back to an idle board. The next trial starts a new worker."""
        if not self._resting:
            self._worker.stop()
            self._resting = True

    def close(self) -> None:
        self._closed = True
        self._worker.kill()

    def _attempt(self, trial: Trial, blobs: Mapping[str, Blob]) -> tuple[Result, Outputs, bool]:
        """Also says whether an earlier trial, or someone's kill, could explain a failure."""
        if self._resting:
            self._spawn()
        if not self._ready:
            self._await_restart()
        was_used, self._used = self._used, True
        try:
            result, outputs = self._worker.run(trial, blobs, trial.timing)
        except WorkerLost as lost:
            self._replace()
            doubtful = lost.measurement.outcome is not Outcome.TIMEOUT
            return Result.failed(trial, lost.measurement), {}, doubtful
        harmless = {Outcome.OK, Outcome.COMPILE_ERROR}
        harmful = {m.outcome for m in result.measurements if not m.not_launched} - harmless
        if harmful or self._worker.resident_bytes > self._fresh_bytes + MAX_GROWTH_BYTES:
            self._replace()
        return result, outputs, bool(harmful) and was_used

    def _discover(self, root: Path) -> Board:
        plain, *others = discovery.environments(root)
        board = self._probe(plain)
        known = {device.identity for device in board.devices} if board else set()
        if others and not (board and any(map(mali_of, board.devices))):
            for environment in others:
                found = self._probe(environment)
                if found and any(d.opencl and d.identity not in known for d in found.devices):
                    return found
            board = self._probe(plain)
        if board:
            return board
        problem = f"{DRIVER_FAILED}: {self._last_failure}; run `rpc_server --doctor`"
        self._settings["opencl"] = False
        self._replace()
        try:
            return dataclasses.replace(self._await_start(), opencl_problem=problem)
        except WorkerLost as lost:
            raise Error(f"the worker cannot start: {lost}") from None

    def _probe(self, environment: dict[str, str]) -> Board | None:
        if self.environment:
            self._worker.stop()
        self.environment = environment
        self._spawn()
        try:
            return self._await_start()
        except WorkerLost as lost:
            self._last_failure = str(lost)
            return None

    def _await_start(self) -> Board:
        board = self._worker.receive(START_LIMIT_S, "starting").board
        assert board
        self._ready, self._fresh_bytes = True, self._worker.resident_bytes
        return board

    def _await_restart(self) -> None:
        for _ in range(3):
            try:
                board = self._await_start()
                if [d.identity for d in board.devices] == [d.identity for d in self.board.devices]:
                    return
                problem = "its devices have changed"
            except WorkerLost as lost:
                problem = str(lost)
            self._replace()
        raise Error(f"the worker cannot start again ({problem}): reboot the board")

    def _replace(self) -> None:
        self._worker.stop()
        self._spawn()

    def _spawn(self) -> None:
        if self._closed:
            raise Error("the server is stopping")
        self._worker: WorkerProcess = WorkerProcess(
            self._settings, self.environment, self._max_memory_bytes
        )
        self._resting = self._ready = self._used = False
