"""Candidates through Mesa's Mali compiler."""

import dataclasses
import json
import os
import subprocess

from remote_tune.api.explanation import profile_target
from remote_tune.export.manifest import write_program
from remote_tune.schedules.limits import Target
from tests.support.farm import ROOT

EMULATION = ROOT / ".emulation"
# No profile has a G57, so it borrows the limits of the G610.
PROFILES = {"T860": "rk3399", "G52": "odroid-n2", "G57": "rk3588", "G610": "rk3588"}


def target_for(gpu):
    """That GPU under Mesa, with no board to ask."""
    device = profile_target(PROFILES[gpu]).device
    info = dataclasses.replace(device.opencl, extensions=("cl_khr_integer_dot_product",))
    device = dataclasses.replace(device, name=f"Mali-{gpu} (Panfrost)", opencl=info)
    return Target(device, present=False)


def compile_all(gpu, programs, folder, loops=False):
    """A report for each Program, in order. Only a Valhall's loops can be read."""
    env = os.environ | {"BIFROST_MESA_DEBUG": "shaders," * loops + "shaderdb"}
    paths = [folder / f"{gpu}-{number}" for number in range(len(programs))]
    for program, path in zip(programs, paths, strict=True):
        write_program(program, path)
    tools, reports = ROOT / "emulation", []
    while len(reports) < len(paths):
        guest = [tools / "mali-run.sh", EMULATION / "mali", gpu, "python3", tools / "mali_check.py"]
        left = paths[len(reports) :]
        done = subprocess.run([*guest, *left], capture_output=True, text=True, env=env)
        reports += map(json.loads, done.stdout.splitlines())
        if len(reports) < len(paths):
            reports.append({"problems": [f"crashed: {done.stderr[-300:]}"], "kernels": {}})
    return reports
