"""A model's own runtime, in a process apart: it writes to the terminal, and a file can crash it."""

import atexit
import contextlib
import importlib
import os
import resource
import signal
import subprocess
import threading
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

from remote_tune.processes import follow_parent, python_command

MAX_REASON_LENGTH = 200
# ONNX Runtime reports to Microsoft unless this is set as it loads (its Privacy.md).
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Runtime:
    key: str
    title: str
    module: str
    usual_kernels: str  # those that its users get
    kernel_sets: tuple[str, ...]  # a result is right if it agrees with any
    # The makers' own definition of an operator, for the few on which all those kernels are wrong.
    arbiter: str


RUNTIMES = {
    # Only an optimised session keeps int8 sums from saturating, but it may merge operators
    # into one that is less exact.
    ".onnx": Runtime(
        "onnxruntime",
        "ONNX Runtime",
        "onnx_runtime",
        "ORT_ENABLE_EXTENDED",
        ("ORT_ENABLE_EXTENDED", "ORT_DISABLE_ALL"),
        "ONNX's reference implementation",
    ),
    # Each rounds int8 in its own way. The first sums in plain int32, which cannot saturate.
    # The second is XNNPACK, which alone has some of MediaPipe's operators.
    ".tflite": Runtime(
        "litert",
        "LiteRT",
        "litert",
        "BUILTIN",
        ("BUILTIN_REF", "BUILTIN", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
        "LiteRT's float kernel",
    ),
}


class CannotRun(Exception):
    """The runtime refused, crashed or hung. The text says which."""


class Rejected(CannotRun):
    """The runtime opened the model, and then refused to run it on these inputs."""


class Hung(CannotRun):
    """The runtime gave no answer in time."""


class Crashed(CannotRun):
    """The runtime's process died, as LiteRT's does when it divides an integer by 0."""


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        code = f"from {__name__} import serve; serve(*map(int, sys.argv[1:]))"
        with theirs:
            self.process = subprocess.Popen(
                python_command(code, str(theirs.fileno()), str(os.getpid())),
                env={**os.environ, **NO_TELEMETRY},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is ours to handle
            )

    def stop(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.wait()


# Starting one takes longer than checking a small model, so one is kept for the next.
_idle: list[_Child] = []
_idle_lock = threading.Lock()
os.register_at_fork(after_in_child=_idle.clear)


@atexit.register
def _stop_idle() -> None:
    with _idle_lock:
        while _idle:
            _idle.pop().stop()


class RemoteFile:
    """Stands for the `File` of the runtime's module, in this package or another."""

    def __init__(
        self, path: Path, limit_s: float, subgraph: int = 0, package: str | None = __package__
    ) -> None:
        self.runtime = RUNTIMES[path.suffix.lower()]
        self._module = f"{package}.{self.runtime.module}"
        self._place, self._limit_s = (path.absolute(), subgraph), limit_s
        with _idle_lock:
            self._child = _idle.pop() if _idle and _idle[-1].process.poll() is None else None

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the file's method, or raise CannotRun. After a crash, another process is started."""
        child, self._child = self._child or _Child(), None
        try:
            child.connection.send((self._module, self._place, method, arguments))
            if not child.connection.poll(self._limit_s):
                raise Hung(f"it gave no answer in {self._limit_s:.0f} s")
            refusal, answer = child.connection.recv()
            self._child = child
        except (EOFError, OSError):
            child.stop()
            raise Crashed(f"it crashed: {_ending(child.process.returncode)}") from None
        finally:
            if self._child is None:
                child.stop()
        if refusal:
            raise refusal
        return answer

    def close(self) -> None:
        if self._child:
            with contextlib.suppress(OSError):
                self._child.connection.send(None)
            _stop_idle()
            with _idle_lock:
                _idle.append(self._child)
            self._child = None


def fastest_ms(run: Callable[[], object]) -> float:
    """Time a few runs, after one that warms up."""
    run()
    return 1e3 * min(timeit.repeat(run, number=1, repeat=3))


def _ending(status: int) -> str:
    return f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"


def _requests(connection: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError):
        while True:
            yield connection.recv()


def serve(descriptor: int, parent_pid: int) -> None:
    """A request of None closes the file."""
    follow_parent(parent_pid)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, file = Connection(descriptor), None
    for request in _requests(connection):
        if request is None:
            file = None
            continue
        module, place, method, arguments = request
        try:
            file = file or importlib.import_module(module).File(*place)
            connection.send((None, getattr(file, method)(*arguments)))
        except Exception as error:  # each runtime has its own kinds
            first_line = next(iter(str(error).strip().splitlines()), type(error).__name__)
            kind = Rejected if isinstance(error, Rejected) else CannotRun
            connection.send((kind(first_line[:MAX_REASON_LENGTH]), None))
