"""Generated OpenCL under other people's checkers."""

import subprocess
import sys

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import remote_tune
from remote_tune.api.explanation import profile_target
from remote_tune.export.manifest import write_program
from remote_tune.schedules.registry import BUILT_IN
from tests.support import mesa, programs
from tests.support.farm import ROOT
from tests.support.strategies import SCALE, draw_candidate, suits

pytestmark = pytest.mark.emulated

CONVOLUTIONS = [
    "conv2d input=1x3x224x224 weight=64x3x7x7 stride=3 pad=2",
    "conv2d input=1x64x56x56 weight=128x64x1x1 stride=2",
]


@pytest.mark.parametrize("gpu", mesa.PROFILES)
def test_mesas_mali_compiler_accepts_defaults_and_samples(gpu, tmp_path):
    explained = [remote_tune.explain(text, mesa.PROFILES[gpu]) for text in CONVOLUTIONS]
    chosen = [*(each.default for each in explained), *explained[1].sample(2)]
    reports = mesa.compile_all(gpu, [candidate.build() for candidate in chosen], tmp_path)
    assert [report["problems"] for report in reports] == [[]] * len(chosen)
    spills = [kernel["spills"] for report in reports[:2] for kernel in report["kernels"].values()]
    assert gpu == "T860" or set(spills) == {0}


def oclgrind(folders):
    checks = ["oclgrind", "--data-races", "--uniform-writes"]
    runner = [sys.executable, ROOT / "emulation/run_programs.py"]
    done = subprocess.run([*checks, *runner, *folders], capture_output=True, text=True)
    assert done.stdout.count("on Oclgrind") == len(folders), done.stderr
    return done.stderr  # it exits with 0 whatever it finds


def test_oclgrind_does_see_faults(tmp_path):
    write_program(programs.opencl_program("y[i / 2] = x[i + 1];"), tmp_path)
    found = oclgrind([tmp_path])
    assert "Invalid read" in found
    assert "data race" in found


@pytest.mark.parametrize("name", [t.name for t in BUILT_IN if suits(t.name, "opencl")])
def test_oclgrind_finds_no_stray_access_or_race(name, tmp_path):
    folders = []

    @settings(max_examples=6 * SCALE, phases=[Phase.generate])
    @given(st.data())
    def collect(data):
        folders.append(tmp_path / str(len(folders)))
        candidate = draw_candidate(data, name, profile_target("rk3399"), ("float32",))
        write_program(candidate.build(), folders[-1])

    collect()
    assert oclgrind(folders) == ""
