"""What the tracker and server cost, and what they survive. Everything stays on loopback.

python -m benchmarks.farm [overhead] [recovery] [scale] [lookup] [soak]
"""

import argparse
import contextlib
import json
import random
import signal
import statistics
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from concurrent import futures
from pathlib import Path

import psutil

from benchmarks import stock_tvm
from benchmarks.scratch import empty_records
from remote_tune.devices.profiles import load_profile
from remote_tune.program.trial import Measurement, Outcome, Result, Timing, Trial
from remote_tune.protocol.address import Address
from remote_tune.protocol.tokens import Token
from remote_tune.records.entries import Record
from remote_tune.records.store import Records
from remote_tune.schedules.limits import Target
from remote_tune.server.agent import Runner
from remote_tune.tuning.client import TrackerClient
from remote_tune.tuning.data import TestData
from remote_tune.workloads.base import Expected
from tests.support import programs
from tests.support.boards import stand_in
from tests.support.farm import Farm, stored, wait_for
from tests.support.relay import Relay

BOARD = load_profile("rk3399").board
STAND_IN_S = 0.5  # half of a published trial on an RK3399
DELAY_S = 0.025  # each way, for counting round trips
ENDLESS = "matmul a=360x480 b=480x384"  # a space that the soak cannot use up


@contextlib.contextmanager
def new_farm():
    with empty_records(), tempfile.TemporaryDirectory() as folder, Farm(Path(folder)) as farm:
        yield farm


def link_to(farm, device, address=None):
    token = Token.parse(farm.token("user"))
    return contextlib.closing(
        TrackerClient(Address.find(address or farm.address), token, "lab", device.identity, 0, len)
    )


def megabytes(process):
    return round(process.memory_info().rss / 1e6, 1)


def cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


class SlowRelay(Relay):
    """Delays each piece by the same time, however many are on their way."""

    def __init__(self, port):
        self.delay_s, self._lines = 0.0, defaultdict(lambda: futures.ThreadPoolExecutor(1))
        super().__init__(port)

    def forward(self, target, data):
        due = time.monotonic() + self.delay_s
        line = self._lines[target]
        line.submit(lambda: (time.sleep(max(0, due - time.monotonic())), target.sendall(data)))


def trial_ms(link, device, kernels):
    """From submitting a new, tiny kernel to holding its verified result."""
    case = TestData(link, Target(device), {"x": programs.X}, {"y": Expected(2 * programs.X, 0, 0)})
    times = []
    for program in kernels:
        started = time.perf_counter()
        result = link.submit(case.trial([program], Timing(0, 0))).result()
        times.append((time.perf_counter() - started) * 1e3)
        assert result.measurements[0].outcome is Outcome.OK
    return statistics.median(times[1:])


def overhead(_):
    kernels = [programs.cpu_program(f"volatile int n = {n};") for n in range(30)]
    with new_farm() as farm, SlowRelay(farm.port) as relay:
        near = farm.start_board()
        device = farm.boards()[0].board.devices[-1]
        with link_to(farm, device) as link:
            ours = trial_ms(link, device, kernels * 5)
            idle = {"server": megabytes(near), "worker": megabytes(near.children()[0])}
            near.end()
            farm.start_board(address=relay.address)
            relay.delay_s = DELAY_S
            delayed = trial_ms(link, device, kernels)
        stock = stock_tvm.trial_ms(farm, len(kernels))
    trips = (delayed - ours) / (2e3 * DELAY_S)
    return {
        "ours_ms": ours,
        "stock_tvm_ms": stock,
        "ratio": stock / ours,
        "round_trips": trips,
        "mb": idle,
    }


def recovery(_):
    """Seconds from a fault's report, or a board's loss, until the next step."""
    seconds = {}
    with new_farm() as farm:
        board, good, notices = farm.start_board(), programs.cpu_program(), []
        with farm.session(device="cpu", notify=notices.append) as session:
            for name, body in {
                "crash": "abort();",
                "hang": "pause();",
                "overrun": "y[1024] = 0;",
            }.items():
                assert (
                    programs.doubles(session, programs.cpu_program(body), timeout_s=1).outcome
                    != "ok"
                )
                started = time.monotonic()
                assert programs.doubles(session, good).outcome == "ok"
                seconds[f"next trial after {name}"] = time.monotonic() - started
            started = time.monotonic()
            board.suspend()
            wait_for(lambda: notices)
            seconds["frozen board noticed"] = time.monotonic() - started
    return seconds


class TimedStandIn(Runner):
    board = BOARD

    def run(self, trial, blobs):
        time.sleep(STAND_IN_S)
        return Result(trial.id, (Measurement(Outcome.OK, samples_ms=(1.0,)),)), {}


def host_boards(address, token, first, count):
    with contextlib.ExitStack() as stack:
        for number in range(int(first), int(first) + int(count)):
            stack.enter_context(stand_in(address, token, TimedStandIn(), name=f"b{number}"))
        signal.pause()


def scale(_, boards=200, jobs=20, seconds=30):
    gpu, program = BOARD.devices[0], programs.opencl_program("// " + "x" * 10_000)
    with new_farm() as farm, contextlib.ExitStack() as stack:
        hosting = "import sys, benchmarks.farm as f; f.host_boards(*sys.argv[1:])"
        hosts = []
        for first in range(0, boards, 25):
            arguments = farm.address, farm.token("board"), first, 25
            hosts.append(farm.spawn(sys.executable, "-c", hosting, *arguments))
        wait_for(lambda: len(farm.boards()) == boards, 120)
        links = [stack.enter_context(link_to(farm, gpu)) for _ in range(jobs)]
        start, counts = time.monotonic() + 3, [0] * jobs

        def feed(number):
            link, pending = links[number], set()
            while time.monotonic() < start + seconds:
                while len(pending) < 2 * boards // jobs:
                    pending.add(link.submit(Trial(uuid.uuid4().hex, gpu.identity, (program,))))
                done, pending = futures.wait(pending, return_when=futures.FIRST_COMPLETED)
                counts[number] += len(done) * (start <= time.monotonic() < start + seconds)

        roles = {"tracker": [farm.tracker], "boards": hosts, "jobs": [psutil.Process()]}
        before = {role: cpu_seconds(processes) for role, processes in roles.items()}
        with futures.ThreadPoolExecutor(jobs) as threads:
            list(threads.map(feed, range(jobs)))
        cores = {role: (cpu_seconds(roles[role]) - s) / (seconds + 3) for role, s in before.items()}
        return {
            "share_of_ideal": sum(counts) / (boards * seconds / STAND_IN_S),
            "trials_a_job": [min(counts), max(counts)],
            "tracker_mb": megabytes(farm.tracker),
            "cores": cores,
        }


def lookup(_):
    microseconds, rng = {}, random.Random(0)
    with empty_records(), Records() as records:
        study = records.study("w", BOARD.devices[0], 1)
        records._db.execute("BEGIN")  # a million commits would take minutes
        for number in range(1, 10**6 + 1):
            record = Record(
                "t", 1, {"n": number}, Measurement(Outcome.OK, samples_ms=(1 + rng.random(),))
            )
            records.add(study, record)
            if number in (10**4, 10**6):
                best = next(records.ranked(study))
                records.set_winner(study, best, best.measurement.samples_ms, ())
                records._db.execute("COMMIT")
                times = []
                for _ in range(500):
                    started = time.perf_counter()
                    next(records.ranked(records.studies("w")[0]))
                    times.append((time.perf_counter() - started) * 1e6)
                microseconds[f"{number} trials"] = statistics.median(times)
                records._db.execute("BEGIN")
    return microseconds


def soak(seconds):
    """A real job, while one board, both workers, the tracker and the job are killed at random.

    The tracker is spared in the second half and one server throughout, to show their memory.
    """
    rng, kills, memory, seen = random.Random(0), [], {"tracker": [], "server": []}, []
    words = ("tune", ENDLESS, "--device", "cpu", "--threads", 1, "--trials", 10**6)
    with new_farm() as farm:
        steady, victim = farm.start_board("--name", "steady"), farm.start_board("--name", "victim")
        job, started = farm.start_job(*words), time.monotonic()
        while (elapsed := time.monotonic() - started) < seconds:
            time.sleep(rng.uniform(5, 12))
            now = stored()
            assert now[: len(seen)] == seen, "a stored trial was lost or changed"
            assert job.poll() is None, job.printed()
            seen = now
            memory["server"].append(megabytes(steady))
            memory["tracker"] += [megabytes(farm.tracker)] * (elapsed > seconds / 2)
            kills.append(
                rng.choice(["server", "worker", "job", *["tracker"] * (elapsed < seconds / 2 - 15)])
            )
            if kills[-1] == "server":
                victim.kill()
                victim = farm.start_board("--name", "victim")
            elif kills[-1] == "worker":
                for worker in rng.choice([steady, victim]).children():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        worker.kill()
            elif kills[-1] == "job":
                job.kill()
                job = farm.start_job(*words)
            else:
                farm.tracker.kill()
                farm.tracker.wait()
                farm.start_tracker()
        job.send_signal(signal.SIGINT)
        job.wait(60)
        records = stored()
    return {
        "kills": {name: kills.count(name) for name in sorted(set(kills))},
        "trials": len(records),
        "distinct": len({record.key for record in records}),
        "failed": sum(record.measurement.outcome != "ok" for record in records),
        **{f"{name}_mb": [mb[0], mb[len(mb) // 2], mb[-1]] for name, mb in memory.items()},
    }


def main():
    parts = {part.__name__: part for part in (overhead, recovery, scale, lookup, soak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--soak-seconds", type=float, default=600)
    args = parser.parse_args()
    for name in args.parts:
        print(name, json.dumps(parts[name](args.soak_seconds)), flush=True)


if __name__ == "__main__":
    main()
