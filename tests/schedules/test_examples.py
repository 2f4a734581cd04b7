"""The worked examples of docs/extending.md, registered as that page says."""

import numpy as np
import pytest

import remote_tune
from examples import row_sums, row_tiles
from remote_tune.workloads.parsing import OPERATORS
from tests.support.farm import ROOT, called


@pytest.fixture
def registered(home, monkeypatch):
    """Alone, so that every trial is theirs."""
    templates = [row_tiles.RowTiles(), row_sums.VectorSums()]
    monkeypatch.setattr("remote_tune.schedules.candidates.TEMPLATES", templates)
    monkeypatch.setitem(OPERATORS, "rowsum", row_sums.ENTRY)


@pytest.mark.parametrize("device", ["cpu", "rk3399"])
def test_the_template_is_short_and_tunes(request, registered, device):
    assert len((ROOT / "examples/row_tiles.py").read_text().splitlines()) < 80
    session = request.getfixturevalue(device)
    result = session.tune("matmul a=12x7 b=7x24 bias=yes residual=yes activation=relu", trials=3)
    assert (result.outcomes, result.winner.template.name) == ({"ok": 3}, "row_tiles")


@pytest.mark.parametrize("device", ["cpu", "rk3399"])
def test_the_operator_is_parsed_tuned_and_run(request, registered, device):
    session, x = request.getfixturevalue(device), np.arange(120, dtype="f4").reshape(10, 12)
    assert session.tune("RowSum a = 10x12", trials=2).outcomes == {"ok": 2}
    assert (session.run("rowsum a=10x12", {"a": x}).outputs["output"] == x.sum(1)).all()
    with pytest.raises(remote_tune.UsageError, match="rowsum needs a="):
        session.run("rowsum")


@pytest.mark.parametrize(("device", "name"), [("opencl", "Mali-G52"), ("cpu", "cortex-a55")])
def test_the_board_is_explained(device, name):
    words = ("matmul a=256x256 b=256x256", "--profile", "examples/my-board.toml")
    assert name in called("explain", *words, "--device", device, cwd=ROOT).stdout
