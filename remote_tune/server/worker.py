"""The expendable child process: the only one that touches OpenCL or runs a kernel."""

import contextlib
import dataclasses
import json
import resource
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remote_tune.devices.device import Board, Device
from remote_tune.devices.profiles import load_profile
from remote_tune.processes import follow_parent
from remote_tune.program.trial import Measurement, Outcome, Result, TensorDigest
from remote_tune.protocol import wire
from remote_tune.protocol.messages import FromWorker, ToWorker
from remote_tune.server import cpuinfo
from remote_tune.server.backend import Announce, Backend, ProgramFailure
from remote_tune.server.cpu import CpuBackend
from remote_tune.server.requirements import is_installed
from remote_tune.server.shells import LocalShell
from remote_tune.server.trial_runner import TrialRunner

if TYPE_CHECKING:
    from remote_tune.server.driver import Driver

NO_PYOPENCL = "PyOpenCL is not installed: sudo apt install python3-pyopencl"
NO_DRIVER = (
    "no OpenCL driver offers a device: on a board run `rpc_server --doctor`; on a PC, "
    "`sudo apt install pocl-opencl-icd` or `pip install 'pyopencl[pocl]'`"
)


# Each device with its backend, and the reason if none of them is an OpenCL device.
Found = tuple[list[tuple[Device, Backend]], str]


def find_devices(root: Path, simulate: str, use_opencl: bool) -> Found:
    found: list[tuple[Device, Backend]] = []
    problem = NO_PYOPENCL
    if use_opencl and is_installed("pyopencl"):
        from remote_tune.server.opencl import OpenCLBackend

        for driver in _drivers(simulate):
            device = driver.description()
            assert device.opencl
            found.append((device, OpenCLBackend(driver, device.opencl)))
        problem = "" if found else NO_DRIVER
    for device in cpuinfo.clusters(LocalShell(root)):
        assert device.cpu
        backend = CpuBackend(device.cpu)
        if simulate:
            device = dataclasses.replace(
                device, simulated=load_profile(simulate).name, timed_on=device.name
            )
        found.append((device, backend))
    return found, problem


def _drivers(simulate: str) -> list["Driver"]:
    from remote_tune.server.driver import find_drivers
    from remote_tune.server.simulator import SimulatedDriver

    drivers = find_drivers()
    if simulate and drivers:
        return [SimulatedDriver(drivers[0], load_profile(simulate))]
    return drivers


def run(backend: Backend, request: ToWorker, announce: Announce) -> tuple[Result, dict[str, bytes]]:
    trial = request.trial
    blobs = dict(zip(request.digests, map(Path, request.paths), strict=True))
    runner = TrialRunner(backend, trial, blobs, announce)
    try:
        measurements = runner.measure()
    except ProgramFailure as failure:
        return Result.failed(trial, failure.measurement), {}
    except MemoryError:
        out_of_memory = Measurement(Outcome.OUT_OF_RESOURCES, "ran out of memory for its buffers")
        return Result.failed(trial, out_of_memory), {}
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        return Result(trial.id, (), refusal=f"the trial is malformed: {error!r}"), {}
    names = tuple(TensorDigest(name, "") for name in runner.outputs)
    return Result(trial.id, measurements, names), runner.outputs


def main() -> None:
    serve(lambda given: find_devices(Path(given["root"]), given["simulate"], given["opencl"]))


def serve(find: Callable[[dict[str, Any]], Found]) -> None:
    settings = json.loads(sys.argv[1])
    follow_parent(settings["parent"])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, Linux should pick this process
        Path("/proc/self/oom_score_adj").write_text("1000")
    server = Connection(settings["socket"])
    found, problem = find(settings)
    backends = {device.identity: backend for device, backend in reversed(found)}
    server.send_bytes(wire.dumps(FromWorker(Board(tuple(d for d, _ in found), problem))))

    def announce(phase: str) -> None:
        server.send_bytes(wire.dumps(FromWorker(phase=phase)))

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = wire.loads(ToWorker, server.recv_bytes())
            result, outputs = run(backends[request.trial.device], request, announce)
            server.send_bytes(wire.dumps(FromWorker(result=result)))
            while outputs:
                server.send_bytes(outputs.pop(next(iter(outputs))))
