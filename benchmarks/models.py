"""Published models beside their own runtimes, on this machine's CPU.

    python -m benchmarks.models [NAME...] [--threads 1 2] [--tune SECONDS]
    python -m benchmarks.models [NAME...] --values

A name is one of benchmarks/zoo.py's, or a file. Our side is the exported library, and the other
ONNX Runtime or LiteRT as installed. Each is called from Python in a process of its own, and the
two take turns. `--values` times nothing: it checks each model on the CPU and on simulated OpenCL.
"""

import argparse
import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import remote_tune
from benchmarks import contestant, zoo
from benchmarks.kernels import in_turns
from benchmarks.scratch import empty_records
from remote_tune.tuning.model.choices import compile_best

HEADINGS = (
    *("Model", "Threads", "Ours, ms", "Theirs, ms", "Speed", "Launches"),
    *("Our MB", "Their MB", "Compile, s", "Second run starts, s", "And ends, s"),
)
# The command itself, which also says when it hands the model to the board.
TIMED_RUN = """
import sys, time
from remote_tune import Session
from remote_tune.cli import main
def execute(*arguments, original=Session.execute, **options):
    print("started", time.time(), file=sys.stderr)
    return original(*arguments, **options)
Session.execute = execute
main()
"""


class Side:
    """A process that answers each line. Between its turns it is stopped: idle threads spin."""

    def __init__(self, *command, **variables):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed by close)
        self._process = subprocess.Popen(
            [*map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | variables,
        )
        self._reply()

    def ask(self, line=""):
        self._process.send_signal(signal.SIGCONT)
        print(line, file=self._process.stdin, flush=True)
        return json.loads(self._reply())

    def _reply(self):
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise remote_tune.Error(self._log.read())
        self._process.send_signal(signal.SIGSTOP)
        return line

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._log.close()


class Contestant(Side):
    def __init__(self, path, threads, folder, **variables):
        files = folder / "inputs.pickle", (saved := folder / "outputs.pickle")
        script = sys.executable, "-P", contestant.__file__
        super().__init__(*script, path, threads, *files, **variables)
        self.outputs, self.peak_mb = pickle.loads(saved.read_bytes()), 0

    def __call__(self):
        samples_ms, self.peak_mb = self.ask()
        return samples_ms


def load(entry):
    return remote_tune.load_model(entry.path, entry.shapes, fix=entry.fix)


def race(model, threads, folder, inputs=None):
    terms = contestant.describe(model, inputs or model.sample_inputs())
    (folder / "inputs.pickle").write_bytes(pickle.dumps(terms))
    with (
        contextlib.closing(Contestant(folder / "libmodel.so", threads, folder)) as ours,
        contextlib.closing(Contestant(model.path, threads, folder)) as theirs,
    ):
        # The export has checked a quantised model, whose outputs may drift, operator by operator.
        for name, values in () if model.quantized else theirs.outputs.items():
            atol = 1e-3 * np.abs(values).max(initial=0) + 1e-6
            np.testing.assert_allclose(ours.outputs[name], values, 0, atol, err_msg=name)
        return *in_turns(ours, theirs), ours.peak_mb, theirs.peak_mb


def second_run(entry, threads):
    """Seconds until the board is given the model, and until the command ends."""
    words = "run", *entry.words, "--device=cpu", f"--threads={threads}"
    began = time.time()
    done = subprocess.run([sys.executable, "-c", TIMED_RUN, *words], capture_output=True, text=True)
    if done.returncode:
        raise remote_tune.Error(done.stderr)
    return float(done.stderr.split("started ")[1].split()[0]) - began, time.time() - began


def speed(name, entry, sessions, tune_s):
    for session in sessions:
        began, model = time.monotonic(), load(entry)
        launches = compile_best(model, session.target).program.launches
        compile_s = time.monotonic() - began
        if tune_s:
            remote_tune.tune_model(session, model, time_s=tune_s)
        with tempfile.TemporaryDirectory() as folder:
            remote_tune.export_library(model, folder, session)
            ours, theirs, *peaks = race(model, session.threads, Path(folder))
        cells = [name, session.threads, f"{ours:.4g}", f"{theirs:.4g}", f"{theirs / ours:.2f}"]
        cells += [sum(not launch.setup for launch in launches), *map(round, peaks)]
        # Later thread counts find some of their kernels compiled.
        seconds = (compile_s, *second_run(entry, session.threads)) if session is sessions[0] else ()
        row([*cells, *([f"{x:.1f}" for x in seconds] or [""] * 3)])


def values(name, entry, sessions, _):
    model = load(entry)
    for session in sessions:
        row([name, session.device.kind, remote_tune.run_model(session, model).verdict.text])


def row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(arguments):
    names = arguments.names or (zoo.MODELS if arguments.values else zoo.USUAL)
    entries = {Path(name).name: zoo.find(name) for name in names}
    for entry in entries.values():
        assert entry.path.exists()
    part, headings = speed, HEADINGS
    places = [{"device": "cpu", "threads": threads} for threads in arguments.threads]
    if arguments.values:
        part, headings = values, ("Model", "Device", "Check")
        places = [{"device": "cpu"}, {"device": "opencl", "simulate": "rk3399"}]
        places = [place for place in places if arguments.device in (None, place["device"])]
    failures = 0
    with empty_records(), contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(remote_tune.Session(**place)) for place in places]
        sessions[0].run("matmul a=4x4 b=4x4")  # our C is built once for all models
        row(headings)
        row(["---"] * len(headings))
        for name, entry in entries.items():
            try:
                part(name, entry, sessions, arguments.tune)
            except (remote_tune.Error, AssertionError) as error:
                row([name, "failed: " + " ".join(str(error).split())])
                failures += 1
    return bool(failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="for each model")
    parser.add_argument("--values", action="store_true")
    parser.add_argument("--device", choices=["cpu", "opencl"], help="for --values; default: both")
    sys.exit(main(parser.parse_args()))
