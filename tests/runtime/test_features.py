"""Code for one CPU never runs on a CPU that lacks its instructions."""

import dataclasses
import re

import pytest

from remote_tune import export_library
from remote_tune.devices import cores
from remote_tune.runtime import toolchain
from tests.support.deployment import run_example
from tests.support.farm import ROOT
from tests.support.mesa import EMULATION
from tests.support.programs import X, cpu_program

ONES = {"a": X[1:2].repeat(64).astype("i1"), "b": X[1:2].repeat(64).astype("i1")}
INT8 = "matmul a=4x16 b=16x4 dtype=int8"


def test_the_runtime_knows_every_feature_that_code_is_compiled_for():
    known = re.findall(r'\{"(\w+)", ', toolchain.c_files()["hardware.c"].decode())
    tables = (*cores.FEATURES.values(), *cores.EXTENSIONS.values())
    assert set(known) == {name for table in tables for name in table}


def test_a_board_runs_what_needs_its_own_features_and_refuses_the_rest(bench):
    own = tuple(bench.supervisor.board.devices[-1].abilities)
    program = dataclasses.replace(cpu_program(), needs=own)
    assert bench.measure(program).outcome == "ok"
    result = bench.run(dataclasses.replace(program, needs=(*own, "idiva")))
    assert result.refusal.startswith("the trial needs idiva, which ")


@pytest.mark.emulated
def test_an_export_for_an_a76_says_what_an_a53_lacks(home, tmp_path):
    exported = export_library(INT8, tmp_path, "rk3588", device="cpu")
    board = [ROOT / "emulation/board-run.sh", EMULATION / "arm64"]
    done, _ = run_example(exported, ONES, board, {"QEMU_CPU": "cortex-a53"})
    assert done.returncode == 1
    assert done.stderr.startswith("it was compiled for a CPU with asimddp, asimdhp, which this one")
    done, values = run_example(exported, ONES, board, {"QEMU_CPU": "cortex-a76"})
    assert list(values) == [16] * 10, done.stderr


@pytest.mark.emulated
def test_an_export_for_avx2_says_what_an_old_pc_lacks(home, tmp_path):
    (tmp_path / "pc.toml").write_text(
        'memory_mb = 1024\n[cpu]\narch = "x86_64"\nfeatures = ["sse4_2", "avx", "avx2"]\n'
        '[cpu.clusters.big]\nname = "pc"\ncores = [0]\n'
    )
    exported = export_library(INT8, tmp_path, str(tmp_path / "pc.toml"))
    done, _ = run_example(exported, ONES, ["qemu-x86_64", "-cpu", "Nehalem"])
    assert done.returncode == 1
    assert "a CPU with avx, avx2, which this one lacks" in done.stderr
