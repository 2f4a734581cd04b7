"""Records that release 0.1.0 itself has written."""

import contextlib
import csv
import io
import json
import sqlite3
import subprocess

import pytest

from remote_tune.records.merging import merge
from remote_tune.records.store import Records
from tests.support import releases
from tests.support.farm import ROOT, called

# Its own tests' helper makes failures, throttled trials, a winner and its source.
WRITE = """
from remote_tune.cli import main
from remote_tune.tuning.records import ModelRun, Records
from tests.support.history import GPU, add_study
import sys
with Records() as records:
    add_study(records, "matmul a=8x8 b=8x8", range(30))
    model = records.study("model m.onnx 0123456789ab", GPU, 1)
    records.set_model_run(model, ModelRun(2.5, (("Softmax 1x9", 2.0, "generic"),)))
for sys.argv[1:] in (["records", "--json"], ["records", "export"]):
    try:
        main()
    except SystemExit as end:
        assert not end.code
"""


def rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.row_factory, tables = sqlite3.Row, ("studies", "trials", "winners", "model_runs")
        return [dict(row) for name in tables for row in db.execute(f"SELECT * FROM {name}")]


def holds(ours, theirs):
    return all(old.items() <= new.items() for new, old in zip(ours, theirs, strict=True))


@pytest.fixture
def written(home, tmp_path):
    """A real job's records, with more that the release adds now; and what it says of them."""
    with contextlib.closing(sqlite3.connect(home / "records.sqlite")) as db:
        db.executescript((ROOT / "tests/data/records-v1.sql").read_text())
    python = releases.unpack(releases.FIRST, tmp_path)
    listing, table = subprocess.check_output([*python, "-c", WRITE], text=True).split("\n", 1)
    return json.loads(listing), list(csv.DictReader(io.StringIO(table)))


def test_they_open_whole_merge_and_read_as_they_did(home, tmp_path, written):
    path, (listing, table) = home / "records.sqlite", written
    before, old_bytes = rows(path), path.read_bytes()
    with Records(tmp_path / "other.sqlite") as other:
        assert merge(other, path) == len(table) == 33
    assert path.read_bytes() == old_bytes
    ours = json.loads(called("records", "--json").stdout)
    assert holds(ours, listing)
    assert holds(csv.DictReader(io.StringIO(called("records", "export").stdout)), table)
    assert holds(rows(path), before)
    assert ours[1]["disturbed"] == sum(row["throttled"] == "True" for row in table) > 0
    assert ours[1]["speedup"]["low"] < 4 < ours[1]["speedup"]["high"]
    assert "3 studies, 33 trials" in called("report", cwd=tmp_path).stdout
