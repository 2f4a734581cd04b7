"""Stock TVM's own tracker and server, on loopback."""

import importlib.util
import re
import socket
import sys
from pathlib import Path

HOST = "127.0.0.1"


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def start_service(farm, module, *options, port=None):
    """Returns the process and its port."""
    port = port or free_port()
    address = ("--host", HOST, "--port", port, "--port-end", port + 1)
    program = farm.spawn(sys.executable, "-m", f"tvm.exec.{module}", *address, *options)
    program.expect("bind to")
    return program, port


def skip_unused_intrinsics():
    """MetaSchedule imports every vendor's, which takes TVM up to a minute. It may use x86's."""
    name = "tvm.s_tir.tensor_intrin"
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
        if re.search(r"vnni|avx512", Path("/proc/cpuinfo").read_text()):
            importlib.import_module(f"{name}.x86")
