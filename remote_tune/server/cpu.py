"""Running a Program's shared object, through the C runtime that is linked into it."""

import _ctypes
import contextlib
import ctypes
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from remote_tune.devices.device import CpuInfo
from remote_tune.program.program import Launch, Program
from remote_tune.program.trial import LaunchReport, Outcome, Trial
from remote_tune.server.backend import (
    GUARD_BYTES,
    RUNNING,
    Announce,
    Bytes,
    ProgramFailure,
)

ALIGNMENT = 64
MIN_SAMPLE_MS = 0.5  # shorter kernels are repeated within a sample
OUT_OF_MEMORY = -2  # RT_OUT_OF_MEMORY in runtime.h


class HostMemory:
    def __init__(self, nbytes: int) -> None:
        raw = np.empty(nbytes + 2 * GUARD_BYTES + ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % ALIGNMENT
        self._bytes = raw[start : start + nbytes + 2 * GUARD_BYTES]
        self.address: int = self._bytes.ctypes.data + GUARD_BYTES

    @contextlib.contextmanager
    def mapped(self) -> Iterator[Bytes]:
        yield self._bytes


class Call(ctypes.Structure):
    """rt_call in runtime.h."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("count", ctypes.c_int),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    )


class CpuBackend:
    def __init__(self, info: CpuInfo) -> None:
        self._cores = info.cores

    def allocate(self, nbytes: int) -> HostMemory:
        return HostMemory(nbytes)

    def load(
        self, program: Program, memory: Mapping[str, Any], trial: Trial, announce: Announce
    ) -> "CpuExecutable":
        return CpuExecutable(program, memory, self._cores, trial.threads, announce)


class CpuExecutable:
    def __init__(
        self,
        program: Program,
        memory: Mapping[str, HostMemory],
        cores: Sequence[int],
        threads: int,
        announce: Announce,
    ) -> None:
        self._program, self._memory, self._announce = program, memory, announce
        self._repeat = 1
        self._affinity = os.sched_getaffinity(0)
        # The loader knows a library by its path, so this number stays taken until it is unloaded.
        self._file = os.fdopen(os.memfd_create("kernels"), "wb")
        self._file.write(program.library)
        self._file.flush()
        try:
            self._library = ctypes.CDLL(f"/proc/self/fd/{self._file.fileno()}")
            self._setup = self._calls([x for x in program.launches if x.setup])
            self._timed = self._calls([x for x in program.launches if not x.setup])
        except (OSError, AttributeError) as error:
            raise ProgramFailure(Outcome.COMPILE_ERROR, f"cannot be loaded: {error}") from None
        if self._library.rt_start(threads, (ctypes.c_int * len(cores))(*cores), len(cores)):
            raise ProgramFailure(Outcome.OUT_OF_RESOURCES, f"cannot start {threads} threads")

    def first_run(self) -> float:
        self._announce(RUNNING)
        self._run(self._setup)
        return self._run(self._timed)

    def sample(self) -> float:
        elapsed_ms = self._run(self._timed, self._repeat)
        if elapsed_ms * self._repeat < MIN_SAMPLE_MS / 2:
            self._repeat = int(MIN_SAMPLE_MS / elapsed_ms) + 1
            return self._run(self._timed, self._repeat)
        return elapsed_ms

    def reports(self, timed: bool) -> tuple[LaunchReport, ...]:
        if not timed:
            return ()
        alone = [self._calls([] if x.setup else [x]) for x in self._program.launches]
        rounds = []
        for _ in range(5):
            self._announce(RUNNING)
            rounds.append([self._run(calls) if calls else 0.0 for calls in alone])
        return tuple(LaunchReport(time_ms=statistics.median(t)) for t in zip(*rounds, strict=True))

    def close(self) -> None:
        self._library.rt_stop()
        os.sched_setaffinity(0, self._affinity)
        _ctypes.dlclose(self._library._handle)
        self._file.close()

    def _calls(self, launches: Sequence[Launch]) -> "ctypes.Array[Call]":
        calls = (Call * len(launches))()
        for call, launch in zip(calls, launches, strict=True):
            addresses = [self._memory[name].address for name in launch.args]
            call.kernel = ctypes.cast(self._library[f"__tvm_ffi_{launch.kernel}"], ctypes.c_void_p)
            call.count = len(addresses)
            call.buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        return calls

    def _run(self, calls: "ctypes.Array[Call]", repeat: int = 1) -> float:
        seconds = ctypes.c_double()
        status = self._library.rt_time(calls, len(calls), repeat, ctypes.byref(seconds))
        if status == OUT_OF_MEMORY:
            raise ProgramFailure(Outcome.OUT_OF_RESOURCES, "ran out of memory for its workspace")
        if status:
            raise ProgramFailure(Outcome.CRASH, f"the kernel returned status {status}")
        return max(seconds.value * 1e3 / repeat, 1e-6)
