"""A stock TVM server's CPU as a Backend. `compiler/c/guest.c` is the other half."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import signal
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from remote_tune.compiler import toolchain
from remote_tune.devices.device import CpuInfo, Device
from remote_tune.errors import Error
from remote_tune.program.program import Program
from remote_tune.program.trial import LaunchReport, Outcome, Trial
from remote_tune.server import cpuinfo
from remote_tune.server.backend import GUARD_BYTES, RUNNING, Announce, Bytes, ProgramFailure
from remote_tune.server.shells import System

SAMPLES = 4
VERIFY, SAMPLE, BY_LAUNCH = range(3)
EXITS = {
    1: (Outcome.COMPILE_ERROR, "cannot be loaded"),
    2: (Outcome.OUT_OF_RESOURCES, "ran out of memory for its workspace or threads"),
    3: (Outcome.CRASH, "the kernel returned a failure"),
}
MAX_FILE_BYTES = 1 << 19

_numbers = itertools.count()


def _zero_ended(texts: Sequence[str]) -> Bytes:
    return np.frombuffer("".join(f"{text}\0" for text in texts).encode(), np.uint8)


class Guest:
    """Our helper, loaded in one session of a stock server."""

    def __init__(self, session: Any) -> None:
        self.session = session
        # Nothing tells a server's architecture but which of these it can load.
        for self.arch in toolchain.C_TARGETS:
            library = toolchain.link(self.arch, [toolchain.c_object(self.arch, "guest.c")])
            with contextlib.suppress(RuntimeError):
                self.module = session.load_module(self.upload(library))
                return
        raise Error(f"it is not a Linux server on one of {', '.join(toolchain.C_TARGETS)}")

    def upload(self, library: bytes) -> str:
        name = f"remote-tune-{next(_numbers)}.so"
        self.session.upload(bytearray(library), name)
        return name

    def tensor(self, values: Any) -> Any:
        return tvm.runtime.tensor(values, self.session.cpu())

    def read(self, path: str) -> str:
        out = tvm.runtime.empty([MAX_FILE_BYTES], "uint8", self.session.cpu())
        size = self.module["read_file"](self.tensor(_zero_ended([path])), out)
        return out.numpy()[:size].tobytes().decode(errors="replace")

    def devices(self) -> list[Device]:
        facts = self.read("/proc/self/status") + self.read("/proc/meminfo")
        fields = dict(re.findall(r"(?m)^(\w+):\s*(\S+)", facts))
        mask = int(fields["Cpus_allowed"].replace(",", ""), 16)
        cores = [core for core in range(mask.bit_length()) if mask >> core & 1]
        system = System(self.arch, "linux", 0, (*cores,))
        found = cpuinfo.clusters_in({"proc/cpuinfo": self.read("/proc/cpuinfo")}, system)
        # Each buffer is there three times: the server's, the child's, and on its way back.
        memory = int(fields["MemTotal"]) * 1024 * 2 // 3
        return [
            dataclasses.replace(d, memory_bytes=memory, max_buffer_bytes=min(memory, 1 << 30))
            for d in found
        ]


class RemoteMemory:
    """A copy on the host, which crosses the network only when one side has changed."""

    def __init__(self, guest: Guest, nbytes: int) -> None:
        self._copy = np.zeros(nbytes + 2 * GUARD_BYTES, np.uint8)
        self.tensor = tvm.runtime.empty(self._copy.shape, "uint8", guest.session.cpu())
        self.stale = False

    @contextlib.contextmanager
    def mapped(self) -> Iterator[Bytes]:
        if self.stale:
            self._copy, self.stale = self.tensor.numpy(), False
        before = self._copy.copy()
        yield self._copy
        if not np.array_equal(before, self._copy):
            self.tensor.copyfrom(self._copy)


class RemoteBackend:
    def __init__(self, guest: Guest, info: CpuInfo) -> None:
        self._guest, self._cores = guest, info.cores

    def allocate(self, nbytes: int) -> RemoteMemory:
        return RemoteMemory(self._guest, nbytes)

    def load(
        self, program: Program, memory: Mapping[str, Any], trial: Trial, announce: Announce
    ) -> "RemoteExecutable":
        return RemoteExecutable(self._guest, program, memory, self._cores, trial, announce)


class RemoteExecutable:
    def __init__(
        self,
        guest: Guest,
        program: Program,
        memory: Mapping[str, RemoteMemory],
        cores: Sequence[int],
        trial: Trial,
        announce: Announce,
    ) -> None:
        self._guest, self._memory, self._announce = guest, memory, announce
        self._launches = sorted(program.launches, key=lambda launch: not launch.setup)
        self._setup_count = sum(launch.setup for launch in program.launches)
        self._limit_s, self._threads = math.ceil(trial.timing.run_limit_s), trial.threads
        self._file = guest.upload(program.library)
        path = str(guest.session.get_function("tvm.rpc.server.workpath")(self._file))
        symbols = (f"__tvm_ffi_{launch.kernel}" for launch in self._launches)
        self._names = guest.tensor(_zero_ended([path, *symbols]))
        self._cores = guest.tensor(np.array(cores, np.int32))
        self._samples: list[float] = []

    def first_run(self) -> float:
        for memory in self._memory.values():
            memory.stale = True
        return self._run(VERIFY)[0]

    def sample(self) -> float:
        self._samples = self._samples or self._run(SAMPLE)
        return self._samples.pop()

    def reports(self, timed: bool) -> tuple[LaunchReport, ...]:
        if not timed:
            return ()
        rounds = zip(*(self._run(BY_LAUNCH) for _ in range(3)), strict=True)
        times = [*[0.0] * self._setup_count, *map(statistics.median, rounds)]
        return tuple(LaunchReport(time_ms=time_ms) for time_ms in times)

    def close(self) -> None:
        self._guest.session.remove(self._file)

    def _run(self, mode: int) -> list[float]:
        self._announce(RUNNING)
        guest, numbers = self._guest, {name: n for n, name in enumerate(self._memory)}
        plan = [mode, self._threads, self._limit_s, self._setup_count, len(self._launches)]
        for launch in self._launches:
            plan += [len(launch.args), *(numbers[name] for name in launch.args)]
        times = guest.tensor(np.zeros(max(SAMPLES, len(self._launches))).view(np.uint8))
        status = guest.module["run"](
            *(self._names, guest.tensor(np.array(plan, np.int32)), self._cores, times),
            *(memory.tensor for memory in self._memory.values()),
        )
        if status:
            raise ProgramFailure(*self._failure(status))
        return [seconds * 1e3 for seconds in times.numpy().view(np.float64).tolist() if seconds]

    def _failure(self, status: int) -> tuple[Outcome, str]:
        code = -signal.SIGKILL if status == -1 else os.waitstatus_to_exitcode(status)
        if code == -signal.SIGALRM:
            return Outcome.TIMEOUT, f"still running after {self._limit_s} s"
        if code == -signal.SIGKILL:
            return Outcome.OUT_OF_RESOURCES, "was stopped, most likely because memory ran out"
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return EXITS.get(code, (Outcome.CRASH, f"{cause} while running"))
