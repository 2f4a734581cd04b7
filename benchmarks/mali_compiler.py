"""The bounds and the simulator's register model, held against Mesa's real Mali compiler.

    make emulation && python -m benchmarks.mali_compiler

For each GPU it compiles the defaults of a list and some random candidates. Nothing is timed.
The spaces are those for libmali, which are the wider ones; the model is the one for Mesa.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from remote_tune.devices.mali import identify
from remote_tune.schedules.candidates import Candidates
from remote_tune.server.simulator import accumulator_bytes
from remote_tune.workloads.parsing import read_list
from tests.support import mesa

# The limit that Mesa states for a kernel with the fewest registers.
FULL_LIMIT = {"T860": 256, "G52": 256, "G57": 256, "G610": 1024}


def survey(gpu, workloads, samples, details):
    target, rng = mesa.target_for(gpu), np.random.default_rng(0)
    tables = [Candidates(workload, target) for workload in workloads]
    chosen = [table[table.default] for table in tables]
    for number in range(samples):
        table = tables[number % len(tables)]
        chosen.append(table[int(rng.integers(len(table)))])
    programs = [candidate.build() for candidate in chosen]
    with tempfile.TemporaryDirectory() as folder:
        reports = mesa.compile_all(gpu, programs, Path(folder))
    spills = [any(k["spills"] for k in report["kernels"].values()) for report in reports]
    model, agreement = identify(f"Mali-{gpu} (Panfrost)"), {}
    for candidate, program, report in zip(chosen, programs, reports, strict=True):
        for kernel in (k for k in program.kernels if k.name in report["kernels"]):
            facts, held = report["kernels"][kernel.name], accumulator_bytes(kernel.source)
            gap = model.kernel_limit(held, FULL_LIMIT[gpu]) - min(facts["limit"], FULL_LIMIT[gpu])
            agreement[kernel.name] = "equal" if not gap else "higher" if gap > 0 else "lower"
            if details:
                line = {"gpu": gpu, "kernel": kernel.name, "held": held, **facts}
                print(json.dumps({**line, **candidate.config}), file=details, flush=True)
    return {
        "gpu": gpu,
        "programs": len(reports),
        "problems": [problem for report in reports for problem in report["problems"]],
        "defaults_that_spill": sum(spills[: len(tables)]),
        "samples_that_spill": sum(spills[len(tables) :]),
        "modelled_limit": Counter(agreement.values()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", type=Path, default="benchmarks/workloads/resnet18-convs.txt")
    parser.add_argument("--gpus", nargs="+", default=list(mesa.PROFILES), choices=mesa.PROFILES)
    parser.add_argument("--samples", type=int, default=50)
    parser.add_argument("--details", type=argparse.FileType("w"), help="a line for each kernel")
    args = parser.parse_args()
    for name in args.gpus:
        print(
            json.dumps(survey(name, read_list(args.list), args.samples, args.details)), flush=True
        )
