"""Stock TVM's own tracker and server, on loopback."""

import socket
import sys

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
