"""How soon a good kernel arrives: beside MetaSchedule, and warm beside cold.

    python -m benchmarks.convergence metaschedule [--trials 128] [--seeds 3] [--workloads 1 2 3 4]
    python -m benchmarks.convergence winners --trials 1000 --workloads 1 2 [--keep FOLDER]
    python -m benchmarks.convergence transfer

Everything runs on one CPU thread of this machine, and one thing at a time. `winners` times our
winner after two minutes and MetaSchedule's in turns. `--keep` saves its long search for a next run.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import remote_tune
from benchmarks import metaschedule_peer
from benchmarks.scratch import empty_records
from remote_tune.records.store import Records
from tests.support.farm import command

PEER = Path(__file__).with_name("metaschedule_peer.py")
BOTH_WAYS = [
    ("matmul", "512,512,512", "matmul a=512x512 b=512x512"),
    ("conv2d", "1,64,56,56,64,3,1,1", "conv2d input=1x64x56x56 weight=64x64x3x3 pad=1"),
    ("matmul", "128,384,256", "matmul a=128x256 b=256x384"),
    ("conv2d", "1,128,28,28,256,1,2,0", "conv2d input=1x128x28x28 weight=256x128x1x1 stride=2"),
]
SIMILAR = {
    "matmul a=384x384 b=384x384": ["matmul a=256x256 b=256x256", "matmul a=512x512 b=512x512"],
    "conv2d input=1x96x28x28 weight=192x96x3x3 stride=2 pad=1": [
        "conv2d input=1x64x56x56 weight=128x64x3x3 stride=2 pad=1",
        "conv2d input=1x128x28x28 weight=256x128x3x3 stride=2 pad=1",
    ],
}
COLD_TRIALS = 48
OUR_SECONDS, PEER_FINALISTS = 120, 8


def metaschedule(args):
    """Ours gets a tenth of the peer's wall time, start-up included, from empty records."""
    for op, shape, text in (BOTH_WAYS[number - 1] for number in args.workloads):
        for seed in range(args.seeds):
            flags = ["--op", op, "--shape", shape, "--trials", args.trials, "--seed", seed]
            words = [sys.executable, PEER, "--fast-build", *map(str, flags)]
            peer = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
            assert peer["verified"]
            with empty_records():
                where = ("--device", "cpu", "--threads", 1, "--seed", seed, "--json")
                ours = json.loads(
                    command("tune", text, "--time", peer["wall_s"] / 10, *where).stdout
                )
            goal_ms = min(peer["best_ms"], peer["retimed_ms"]) / 0.97
            reached_s = next((s for s, ms in ours["curve"] if ms <= goal_ms), None)
            line = {
                "workload": text,
                "peer_s": peer["wall_s"],
                "peer_ms": min(peer["best_ms"], peer["retimed_ms"]),
                "reached_s": reached_s if ours["best_ms"] <= goal_ms else None,
                "ours_ms": ours["best_ms"],
                "first_measurement_s": ours["curve"][0][0],
            }
            print(json.dumps(line), flush=True)


def peer_finalists(op, shape, folder):
    """How many trials are on record, and a checked function that runs each of the best few."""
    os.environ["TVM_NUM_THREADS"] = "1"
    import tvm
    from tvm.s_tir import meta_schedule as ms

    sizes, rng = [int(x) for x in shape.split(",")], np.random.default_rng(0)
    tensors = metaschedule_peer.workload(op, sizes)
    arrays = [rng.standard_normal([int(d) for d in t.shape], "float32") for t in tensors]
    right, runs = metaschedule_peer.reference(op, sizes, *arrays[:2]), []
    database = ms.database.JSONDatabase(work_dir=str(folder))
    records = database.get_all_tuning_records()
    for record in database.get_top_k(records[0].workload, PEER_FINALISTS):
        schedule = tvm.s_tir.Schedule(record.workload.mod)
        record.trace.apply_to_schedule(schedule, remove_postproc=False)
        function = tvm.tirx.build(schedule.mod, target=record.target)["main"]
        function(*(buffers := [tvm.runtime.tensor(x) for x in arrays]))
        np.testing.assert_allclose(buffers[2].numpy(), right, rtol=1e-3, atol=1e-2)
        runs.append(lambda function=function, buffers=buffers: function(*buffers))
    return len(records), runs


def winners(args):
    """The peer gets the fastest of its finalists, in case a stray timing misled it."""
    from benchmarks.kernels import in_turns, stopwatch, timer

    for op, shape, text in (BOTH_WAYS[number - 1] for number in args.workloads):
        with tempfile.TemporaryDirectory() as scratch, empty_records():
            if not (folder := Path(args.keep or scratch, f"{op}-{shape}")).exists():
                flags = "--op", op, "--shape", shape, "--trials", args.trials, "--work-dir", folder
                words = [sys.executable, PEER, "--fast-build", *map(str, flags)]
                subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
            trials, runs = peer_finalists(op, shape, folder)
            with remote_tune.Session(device="cpu", threads=1) as session:
                winner = session.tune(text, time_s=OUR_SECONDS).winner
                ours, *theirs = in_turns(timer(session, winner), *map(stopwatch, runs))
        print(
            f"{text}: {min(theirs) / ours:.2f}; ours {ours:.3f} ms, "
            f"MetaSchedule's {min(theirs):.3f} ms after {trials} trials",
            flush=True,
        )


def transfer(args):
    """The winners of a cold search, and of a warm one with a third of the trials, in turns."""
    from benchmarks.kernels import in_turns, timer

    ratios = []
    with empty_records(), remote_tune.Session(device="cpu", threads=1) as session:
        for text, others in SIMILAR.items():
            with empty_records():
                session.tune_all(others, trials=COLD_TRIALS * len(others))
                with Records() as records:
                    history = [(study, list(records.trials(study))) for study in records.studies()]
            for seed in range(args.seeds):
                with empty_records():
                    cold = session.tune(text, trials=COLD_TRIALS, seed=seed)
                with empty_records():
                    with Records() as records:
                        for old, trials in history:
                            study = records.study(old.workload, old.device, old.threads)
                            for trial in trials:
                                records.add(study, trial)
                    warm = session.tune(text, trials=COLD_TRIALS // 3, seed=seed)
                cold_ms, warm_ms = in_turns(
                    timer(session, cold.winner), timer(session, warm.winner)
                )
                ratios.append(cold_ms / warm_ms)
                print(f"{text}: cold {cold_ms:.3f} ms, warm {warm_ms:.3f} ms", flush=True)
    print(f"warm speed over cold: geometric mean {statistics.geometric_mean(ratios):.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (metaschedule, winners, transfer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", metavar="FOLDER")
    numbers = range(1, len(BOTH_WAYS) + 1)
    parser.add_argument("--workloads", type=int, nargs="+", choices=numbers, default=numbers)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
