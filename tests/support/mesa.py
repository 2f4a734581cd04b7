"""Candidates through Mesa's Mali compiler."""

import dataclasses
import json
import subprocess

from remote_tune.api.explanation import profile_target
from remote_tune.export.manifest import write_program
from remote_tune.schedules.limits import Target
from tests.support.farm import ROOT

EMULATION = ROOT / ".emulation"
# No profile has a G57, so it borrows the limits of the G610.
PROFILES = {"T860": "rk3399", "G52": "odroid-n2", "G57": "rk3588", "G610": "rk3588"}


def target_for(gpu):
    device = dataclasses.replace(profile_target(PROFILES[gpu]).device, name=f"Mali-{gpu}")
    return Target(device, present=False)


def compile_all(gpu, programs, folder):
    """A report for each Program, in order."""
    paths = [folder / f"{gpu}-{number}" for number in range(len(programs))]
    for program, path in zip(programs, paths, strict=True):
        write_program(program, path)
    tools, reports = ROOT / "emulation", []
    while len(reports) < len(paths):
        guest = [tools / "mali-run.sh", EMULATION / "mali", gpu, "python3", tools / "mali_check.py"]
        done = subprocess.run([*guest, *paths[len(reports) :]], capture_output=True, text=True)
        reports += map(json.loads, done.stdout.splitlines())
        if len(reports) < len(paths):
            reports.append({"problems": [f"crashed: {done.stderr[-300:]}"], "kernels": {}})
    return reports
