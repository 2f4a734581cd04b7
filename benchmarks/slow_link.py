"""`run` of a model with one large weight, with the job, the board or its ssh behind a slow relay.

python -m benchmarks.slow_link [--megabytes 5] [--kilobytes-a-second 100]
"""

import argparse
import contextlib
import json
import time

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.farm import new_farm
from tests.support.farm import command
from tests.support.relay import Relay
from tests.support.sshd import Sshd

INPUTS = 1000


def write_model(path, weight_bytes):
    outputs = weight_bytes // (4 * INPUTS)
    weight = np.random.default_rng(0).standard_normal((INPUTS, outputs), np.float32)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "dense",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, (1, INPUTS))],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, (1, outputs))],
        [numpy_helper.from_array(weight, "w")],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def measure(far, weight_bytes, bytes_per_s):
    """The whole command is timed: starting, compiling and checking too."""
    with new_farm() as farm, contextlib.ExitStack() as stack:
        write_model(model := farm.folder / "dense.onnx", weight_bytes)
        if far == "ssh":
            sshd = stack.enter_context(Sshd(farm.folder))
            relay, where, variables = sshd.cable, ["--ssh", "board"], {"PATH": sshd.path}
            relay.bytes_per_s = bytes_per_s
        else:
            relay, variables = stack.enter_context(Relay(farm.port, bytes_per_s)), {}
            farm.start_board(address=relay.address if far == "board" else None)
            where = ["--key", "lab", "--tracker", relay.address if far == "job" else farm.address]
        started = time.monotonic()
        done = command("run", model, *where, "--device", "cpu", env=variables)
        seconds = time.monotonic() - started
        assert done.returncode == 0, done.stderr
    return {
        "seconds": round(seconds, 1),
        "ratio": round(seconds / (weight_bytes / bytes_per_s), 2),
        "relayed_mb": round(relay.passed_bytes / 1e6, 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=5)
    parser.add_argument("--kilobytes-a-second", type=float, default=100)
    args = parser.parse_args()
    for far in ("job", "board", "ssh"):
        figures = measure(far, int(args.megabytes * 1e6), args.kilobytes_a_second * 1e3)
        print(f"{far} behind the relay", json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
