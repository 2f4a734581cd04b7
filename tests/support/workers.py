"""A real worker with no network, and a stand-in for a Mali's driver."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import psutil

from remote_tune.devices.device import Kind
from remote_tune.program.trial import Check, TensorDigest, Timing, Trial
from remote_tune.protocol.blobs import Blob
from remote_tune.server.shells import LocalShell
from remote_tune.server.supervisor import Supervisor
from tests.support.programs import X


class Bench:
    def __init__(self, root="/", simulate=""):
        self.supervisor = Supervisor(LocalShell(Path(root)), simulate, 4 << 30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.supervisor.close()

    def run(self, *programs, inputs=None, expected=None, atol=0.0, rtol=0.0, **options):
        """On the CPU if the first program has a library. By default x is given, and y is 2 x."""
        blobs = {}

        def digest(values):
            blob = Blob(tempfile.TemporaryFile())  # noqa: SIM115 (closed with the Blob)
            blob.append(values.tobytes())
            return blobs.setdefault(blob.digest, blob).digest

        inputs, expected = ({"x": X}, {"y": 2 * X}) if inputs is None else (inputs, expected or {})
        device = self.supervisor.board.of_kind(Kind.CPU if programs[0].library else Kind.OPENCL)[0]
        given = tuple(TensorDigest(name, digest(values)) for name, values in inputs.items())
        checks = tuple(Check(name, digest(x), atol, rtol) for name, x in expected.items())
        trial = Trial("t", device.identity, programs, given, checks, **options)
        return self.supervisor.run(trial, blobs)[0]

    def measure(self, program, **options):
        return self.run(program, **{"timing": Timing(1, 1), **options}).measurements[0]


def mapped_library(word):
    """The path of a library that this process has once OpenCL is loaded."""
    ctypes.CDLL("libOpenCL.so.1").clGetPlatformIDs(0, None, ctypes.byref(ctypes.c_uint()))
    paths = [mapping.path for mapping in psutil.Process().memory_maps()]
    return next(path for path in paths if f"/{word}" in path and "devices" not in path)


@functools.cache
def _fake_mali():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("fake_mali.c")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-ldl"], cwd=folder, check=True)
        return Path(folder, "a.out").read_bytes()


class FakeMali:
    """Its `variables` put it in place of the system's loader. Its watchdog is 500 ms."""

    def __init__(self, folder, group_ms=0.01, fault="", name="libOpenCL.so.1"):
        self.path, self._log = folder / "fake" / name, folder / "launches"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(_fake_mali())
        self._log.write_text("")
        self.variables = {
            "LD_LIBRARY_PATH": str(folder / "fake"),
            "REAL_LOADER": mapped_library("libOpenCL"),
            "LAUNCH_LOG": str(self._log),
            "GROUP_MS": str(group_ms),
            "FAULT": fault,
        }

    @contextlib.contextmanager
    def bench(self, monkeypatch, root="/"):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)
        with Bench(root) as bench:
            yield bench

    def launches(self):
        """The work-groups of each."""
        return [int(word) for word in self._log.read_text().split()[::2]]

    def queued(self):
        """For each launch, the earlier ones that nobody had waited for."""
        return [int(word) for word in self._log.read_text().split()[1::2]]
