"""The process that holds one borrowed board. TVM's client has no time-outs, so it may be killed."""

from typing import Any

from tvm import rpc

from remote_tune.bridge.remote import Guest, RemoteBackend
from remote_tune.errors import Error
from remote_tune.server import worker

NO_OPENCL = (
    "a bridged board offers its CPU alone: TVM's wheel cannot run OpenCL, and its server cannot "
    "state a kernel's work-group limit; for the GPU, run rpc_server on the board"
)


def borrow(settings: dict[str, Any]) -> worker.Found:
    """No devices, and the reason, if that fails."""
    host, port, key = settings["host"], settings["port"], settings["key"]
    try:
        if settings["is_tracker"]:
            guest = Guest(rpc.connect_tracker(host, port).request(key))
        else:
            guest = Guest(rpc.connect(host, port, key))
        return [(d, RemoteBackend(guest, d.cpu)) for d in guest.devices() if d.cpu], NO_OPENCL
    except (Error, OSError, RuntimeError, ValueError) as error:
        return [], " ".join(str(error).split())[-300:]


def main() -> None:
    worker.serve(borrow)
