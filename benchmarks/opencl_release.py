"""Default OpenCL kernels on this machine's driver, beside those of release 0.1.0.

    python -m benchmarks.opencl_release

The two take turns, each from empty records, and each verifies its values. A ratio above 1 means
that this version is faster.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from remote_tune.workloads.parsing import read_list
from tests.support import releases

LISTS = Path(__file__).parent / "workloads"
TIMER = """
import sys, remote_tune
with remote_tune.Session(device="opencl") as session:
    for line in sys.stdin:
        print(session.run(line).latency_ms, flush=True)
"""


def start(stack, python):
    home = stack.enter_context(tempfile.TemporaryDirectory())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | {"REMOTE_TUNE_HOME": home}
    return stack.enter_context(subprocess.Popen([*python, "-c", TIMER], env=env, **pipes))


def latency_ms(timer, workload):
    print(workload, file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    lists = [LISTS / "opencl.txt", LISTS / "mobilenet-layers.txt"]
    parser.add_argument("--lists", nargs="+", type=Path, default=lists)
    parser.add_argument("--rounds", type=int, default=3)
    args, ratios = parser.parse_args(), []
    with contextlib.ExitStack() as stack:
        old = releases.unpack(releases.FIRST, stack.enter_context(tempfile.TemporaryDirectory()))
        timers = [start(stack, python) for python in ([sys.executable], old)]
        for workload in (workload for path in args.lists for workload in read_list(path)):
            rounds = [[latency_ms(x, workload) for x in timers] for _ in range(args.rounds)]
            now, before = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(before / now)
            print(f"{ratios[-1]:5.2f}  {now:8.3f} ms against {before:8.3f}  {workload}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
