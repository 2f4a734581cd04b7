"""One worker process, seen from the server: its messages, its time limits and its death."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path

from remote_tune.processes import python_command
from remote_tune.program.trial import Measurement, Outcome, Result, Timing, Trial
from remote_tune.protocol import wire
from remote_tune.protocol.blobs import Blob
from remote_tune.protocol.messages import FromWorker, ToWorker
from remote_tune.protocol.tokens import TOKEN_VARIABLE
from remote_tune.server.backend import BUILDING, RUNNING
from remote_tune.server.sysfs import text

POLL_S = 0.1
LOG_TAIL_BYTES = 600

WORKER = "from remote_tune.server.worker import main; main()"

Outputs = dict[str, bytes]


class WorkerLost(Exception):
    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.measurement = Measurement(outcome, message)


class WorkerProcess:
    def __init__(
        self,
        settings: Mapping[str, object],
        environment: Mapping[str, str],
        max_bytes: int,
        code: str = WORKER,
    ) -> None:
        self._max_bytes = max_bytes
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by stop)
        ours, theirs = socket.socketpair()
        arguments = json.dumps({**settings, "socket": theirs.fileno(), "parent": os.getpid()})
        variables = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYOPENCL_NO_CACHE": "1"}
        variables.pop(TOKEN_VARIABLE, None)
        with theirs:
            self._process = subprocess.Popen(
                python_command(code, arguments),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env={**variables, **environment},
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the server, and must not look like a crash
            )
        self._connection = Connection(ours.detach())

    @property
    def resident_bytes(self) -> int:
        pages = text(Path(f"/proc/{self._process.pid}/statm")).split()[1:2]
        return int(pages[0]) * os.sysconf("SC_PAGE_SIZE") if pages else 0

    def run(
        self, trial: Trial, blobs: Mapping[str, Blob], limits: Timing
    ) -> tuple[Result, Outputs]:
        paths = [f"/proc/{os.getpid()}/fd/{blob.file.fileno()}" for blob in blobs.values()]
        self._send(ToWorker(trial, tuple(blobs), tuple(paths)))
        phase = BUILDING
        while True:
            limit_s = limits.run_limit_s if phase == RUNNING else limits.build_limit_s
            message = self.receive(limit_s, phase)
            if message.result:
                outputs = {
                    tensor.name: self._receive_bytes(limits.build_limit_s, BUILDING)
                    for tensor in message.result.outputs
                }
                return message.result, outputs
            phase = message.phase

    def _send(self, request: ToWorker) -> None:
        self._log.truncate(0)
        try:
            self._connection.send_bytes(wire.dumps(request))
        except OSError:
            raise self._death() from None

    def receive(self, limit_s: float, doing: str) -> FromWorker:
        return wire.loads(FromWorker, self._receive_bytes(limit_s, doing))

    def _receive_bytes(self, limit_s: float, doing: str) -> bytes:
        waited_s, last = 0.0, time.monotonic()
        try:
            while not self._connection.poll(POLL_S):
                # Time that the whole board spent frozen is not held against the kernel.
                now = time.monotonic()
                waited_s, last = waited_s + min(now - last, 5 * POLL_S), now
                if waited_s > limit_s:
                    raise WorkerLost(Outcome.TIMEOUT, f"still {doing} after {limit_s:.3g} s")
                if self.resident_bytes > self._max_bytes:
                    message = f"ran out of memory: it took more than {self._max_bytes >> 20} MiB"
                    raise WorkerLost(Outcome.OUT_OF_RESOURCES, message)
            return self._connection.recv_bytes()
        except (EOFError, OSError):
            raise self._death(doing) from None

    def kill(self) -> None:
        """Safe to call from any thread."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _death(self, doing: str = "idle") -> WorkerLost:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            status = 0
        if status == -signal.SIGKILL:
            message = f"was killed while {doing}, most likely because memory ran out"
            return WorkerLost(Outcome.OUT_OF_RESOURCES, message)
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        printed = " ".join(self._log.read().decode(errors="replace").split())
        message = f"{cause} while {doing}"
        return WorkerLost(Outcome.CRASH, f"{message}: {printed}" if printed else message)
