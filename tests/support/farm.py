"""The real programs as processes, on loopback."""

import contextlib
import io
import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import remote_tune
from remote_tune.cli.group import run_command
from remote_tune.folders import tracker_folder
from remote_tune.protocol.tokens import Bearer
from remote_tune.records.store import Records
from remote_tune.tracker.identity import Identity

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def wait_for(condition, limit_s=60, what="the condition"):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come within {limit_s} s"
        time.sleep(0.02)
    return value


def command(*words, program="remote-tune", env=None, timeout=300, cwd=None):
    return subprocess.run(
        [BIN / program, *map(str, words)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        timeout=timeout,
        cwd=cwd,
    )


def called(*words, cwd="."):
    """As `command`, but in this process, for tests whose subject is not the process."""
    out, errors = io.StringIO(), io.StringIO()
    with (
        contextlib.chdir(cwd),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
        pytest.raises(SystemExit) as ended,
    ):
        run_command([*map(str, words)])
    status = ended.value.code or 0
    return subprocess.CompletedProcess(words, status, out.getvalue(), errors.getvalue())


def stored():
    with Records() as records:
        return [record for study in records.studies() for record in records.trials(study)]


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Program(psutil.Popen):
    def __init__(self, arguments, log, env=None):
        self.log, self.out = log, log.with_suffix(".out")
        with log.open("w") as errors, self.out.open("w") as out:
            super().__init__(
                [*map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                env={**os.environ, **(env or {})},
                start_new_session=True,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def printed(self):
        return self.out.read_text() + self.log.read_text()

    def expect(self, pattern, limit_s=60):
        try:
            return wait_for(lambda: re.search(pattern, self.printed()), limit_s, repr(pattern))
        except AssertionError as error:
            raise AssertionError(f"{error}; it printed:\n{self.printed()}") from None

    def signal_a_thread(self, number):
        """The kernel may hand a process's signal to any thread. Linux prefers the one named."""
        os.kill(min(thread.id for thread in self.threads() if thread.id != self.pid), number)

    def end(self):
        """With its children, at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [self, *self.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.wait()


class Farm:
    def __init__(self, folder, *tracker_options):
        self.folder, self.programs, self.port = folder, [], 0
        self._numbers = itertools.count()
        self.identity = Identity(tracker_folder())
        self.start_tracker(*tracker_options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for program in reversed(self.programs):
            program.end()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def token(self, bearer):
        return self.identity.token(Bearer(bearer)).reveal()

    def spawn(self, *arguments, env=None):
        program = Program(arguments, self.folder / f"{next(self._numbers)}.log", env)
        self.programs.append(program)
        return program

    def start_tracker(self, *options):
        self.tracker = self.spawn(BIN / "remote-tune", "tracker", "--port", self.port, *options)
        self.port = int(self.tracker.expect(r"listening on 127.0.0.1:(\d+)")[1])

    def start_board(self, *options, key="lab", address=None, env=None, launcher=None, wait=True):
        board = self.spawn(
            *(launcher or [BIN / "rpc_server"]),
            *("--tracker", address or self.address, "--key", key, *options),
            env={"REMOTE_TUNE_TOKEN": self.token("board"), **(env or {})},
        )
        if wait:
            board.expect("joined", 240)
        return board

    def start_job(self, *words, key="lab"):
        return self.spawn(BIN / "remote-tune", *words, "--key", key, "--tracker", self.address)

    def boards(self):
        return remote_tune.list_boards(self.address)

    def session(self, key="lab", **options):
        return remote_tune.Session(key=key, tracker=self.address, **{"builders": 1, **options})
