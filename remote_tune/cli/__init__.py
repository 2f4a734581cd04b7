"""The `remote-tune` command. Each module here imports its heavy parts only when it runs."""

import os
import signal
import sys

from remote_tune.interrupts import ending_quietly


def main() -> None:
    # The reference is computed once a workload; OpenBLAS's idle threads would spin through timings.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with ending_quietly():
        from remote_tune.cli.group import run_command

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        run_command()
