"""The packed server on Debian 12's own packages, under qemu. Values count here; times do not."""

import numpy as np
import pytest

from remote_tune.schedules.candidates import Candidates
from remote_tune.workloads.parsing import parse_operator
from tests.support.farm import ROOT, command
from tests.support.mesa import EMULATION
from tests.support.strategies import run_candidate

pytestmark = pytest.mark.emulated

CPU_WORKLOADS = [
    "conv2d input=1x9x11x10 weight=18x9x3x3 pad=1 bias=yes activation=relu",
    "conv2d input=1x6x15x15 weight=6x1x3x3 stride=2 pad=1 groups=6",
    "conv2d input=1x8x9x9 weight=5x8x1x1 stride=2 dtype=float16",
    "matmul a=3x200 b=21x200 transpose=b dtype=float64",
]


@pytest.mark.parametrize(
    ("system", "arch", "core"),
    [("arm64", "aarch64", "cortex-a72"), ("armhf", "armv7", "cortex-a15")],
)
def test_a_fresh_board_joins_tunes_and_runs(farm, tmp_path, system, arch, core):
    packed = tmp_path / "rpc_server.pyz"
    command("pack-server", "-o", packed)
    farm.start_board(
        launcher=[ROOT / "emulation/board-run.sh", EMULATION / system, "python3", packed]
    )

    with farm.session(device="cpu") as session:
        assert (session.device.cpu.arch, session.device.name) == (arch, core)
        assert session.tune("matmul a=40x24 b=24x20", trials=6).outcomes == {"ok": 6}
        for text in CPU_WORKLOADS:
            candidates = Candidates(parse_operator(text), session.target)
            for template, space in candidates.spaces:
                config = space.config(np.random.default_rng(0).integers(len(space)))
                run_candidate(
                    session, candidates[candidates.find(template.name, template.revision, config)]
                )

    with farm.session(device="opencl") as session:
        dtype = "float16" if system == "armhf" else "float32"
        text = f"conv2d input=1x4x5x5 weight=9x4x1x3 bias=yes activation=relu6 dtype={dtype}"
        session.check(text)
        candidates = Candidates(parse_operator(text), session.target)
        run_candidate(session, candidates[candidates.default], timeout_s=120)
