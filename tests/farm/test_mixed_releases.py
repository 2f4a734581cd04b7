"""Jobs, trackers and servers of release 0.1.0 work with today's."""

import sys

import pytest

from tests.support import releases
from tests.support.farm import ROOT, stored

# Its input, its output and its code are each longer than either release's chunks.
JOB = """
import dataclasses, sys
import numpy as np
import remote_tune
from tests.support.programs import X, cpu_program

noise = np.random.default_rng(0).integers(0, 256, 2_500_000, np.uint8)
program = cpu_program()
load = remote_tune.Buffer("load", "uint8", noise.shape, remote_tune.Role.INOUT)
program = dataclasses.replace(
    program, buffers=(*program.buffers, load), library=program.library + noise.tobytes()
)
for key in sys.argv[2:]:
    with remote_tune.Session(key=key, tracker=sys.argv[1], device="cpu") as session:
        noise += 1
        done = session.execute(program, {"x": X, "load": noise}, {"y": 2 * X})
        assert done.outcome == "ok", done.message
        assert (done.outputs["load"] == noise).all()
        print(session.device.identity)
"""
# A CPU's kernel finds its threads and its workspace in another way in each release.
COMPILED = """
import sys
import remote_tune

for terms in {"device": "cpu", "threads": 2}, {"device": "opencl"}:
    with remote_tune.Session(key=sys.argv[2], tracker=sys.argv[1], builders=1, **terms) as session:
        done = session.tune(f"conv2d input=1x8x20x20 weight={sys.argv[3]}x8x3x3 pad=1", trials=1)
        assert done.outcomes == {"ok": 1}, done
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return releases.unpack(releases.FIRST, tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("tracker", ["old", "new"])
def test_each_job_runs_on_each_server_which_keep_one_identity(farm, old, tracker):
    if tracker == "old":
        farm.tracker.end()
        farm.spawn(*old, "-m", "remote_tune", "tracker", "--port", farm.port).expect("listening")
    farm.start_board(key="old", launcher=[*old, "-m", "remote_tune.server"])
    farm.start_board(key="new")
    identities = set()
    for python in (old, ["env", f"PYTHONPATH={ROOT}", sys.executable]):
        job = farm.spawn(*python, "-c", JOB, farm.address, "old", "new")
        assert job.wait(200) == 0, job.printed()
        identities.update(job.out.read_text().splitlines())
    assert len(identities) == 1


def test_each_release_tunes_on_the_others_server(farm, old):
    farm.start_board(key="old", launcher=[*old, "-m", "remote_tune.server"])
    farm.start_board(key="new")
    new = ["env", f"PYTHONPATH={ROOT}", sys.executable]
    for python, key, filters in ((old, "new", 16), (new, "old", 24)):
        job = farm.spawn(*python, "-c", COMPILED, farm.address, key, filters)
        assert job.wait(400) == 0, job.printed()
    assert len(stored()) == 4
