import csv
import io
import json
from importlib import metadata

import jsonschema
import pytest

from remote_tune import Error
from remote_tune.records import merging
from remote_tune.records.entries import ModelRun
from remote_tune.records.store import Records
from tests.support.farm import called
from tests.support.history import GPU, SIMULATED, add_study

FORMULA = '=HYPERLINK("x"),\n\x1b[2J[red]'


@pytest.fixture
def records(home):
    with Records() as opened:
        add_study(opened, "first", range(10), words=FORMULA)
        add_study(opened, "second", range(5), SIMULATED)
        yield opened


def listed():
    return json.loads(called("records", "list", "--json").stdout)


def test_list_show_and_remove(records):
    assert [(s["id"], s["trials"], s["best_ms"], s["simulated"]) for s in listed()] == [
        (1, 10, 1.0, False),
        (2, 5, 1.0, True),
    ]
    assert "not on the board" in called("records").stdout.splitlines()[2]
    shown = called("records", "show", 1).stdout
    assert ("8 ok, 2 wrong_result" in shown, "[red]" in shown, "\x1b" in shown) == (
        True,
        True,
        False,
    )
    assert len(json.loads(called("records", "show", 1, "--json").stdout)["records"]) == 10

    refused = called("records", "remove", 1, 7)
    assert (refused.returncode, "no study has the id 7" in refused.stderr, len(listed())) == (
        2,
        True,
        2,
    )
    second = records.studies()[1]
    trial = next(records.trials(second))
    assert called("records", "remove", 2).returncode == 0
    assert ([s["id"] for s in listed()], list(records.trials(second))) == ([1], [])
    assert records.study("third", GPU, 1).id == 3
    with pytest.raises(Error, match="removed while it ran"):
        records.add(second, trial)


def test_csv_has_every_trial_and_no_formula(records):
    rows = list(csv.DictReader(io.StringIO(called("records", "export").stdout)))
    assert [row["simulated"] for row in rows] == ["False"] * 10 + ["True"] * 5
    assert (rows[4]["message"], rows[4]["latency_ms"], rows[4]["config.n"]) == (
        "'" + FORMULA.replace("\x1b", " "),
        "",
        "4",
    )
    assert (
        float(rows[0]["latency_ms"])
        == next(records.trials(records.studies()[0])).measurement.latency_ms
    )
    assert called("records", "export", "-o", records.path).returncode == 2
    assert len(listed()) == 2


def test_t4_meets_kernel_tuners_own_schema(records, tmp_path):
    assert "give its id" in called("records", "export", "--format", "T4").stderr
    called("records", "export", 2, "-o", path := tmp_path / "OUT.JSON")
    written = json.loads(path.read_text())
    name = f"kernel_tuner/schema/T4/{written['schema_version']}/results-schema.json"
    jsonschema.validate(
        written, json.loads(metadata.distribution("kernel_tuner").locate_file(name).read_text())
    )
    assert [r["invalidity"] for r in written["results"]] == ["correct"] * 4 + ["correctness"]
    assert [len(r["measurements"]) for r in written["results"]] == [1, 1, 1, 1, 0]
    assert written["metadata"]["simulated"]


def contents(records):
    return {
        (study.workload, study.device): (
            list(records.trials(study)),
            next(records.ranked(study), None),
            records.model_run(study),
        )
        for study in records.studies()
    }


def test_merging_keeps_ours_adds_theirs_and_can_be_repeated(records, tmp_path):
    ours, path = contents(records), tmp_path / "their #1?.sqlite"
    with Records(path) as other:
        other.set_model_run(other.study("model", GPU, 1), ModelRun(2.0, (("a", 1.0, "tuned"),)))
        study = add_study(other, "second", range(3))
        other.set_winner(study, next(other.trials(study)), [0.5], [], "not the fastest trial")
        add_study(other, "first", range(8, 12), words=FORMULA)
        theirs = contents(other)
    before = path.read_bytes()
    assert called("records", "merge", path, path).stdout.split("\n")[:2] == [
        f"{path}: 5 new trials",
        f"{path}: 0 new trials",
    ]
    merged, first = contents(records), ("first", GPU)
    assert merged.pop(first)[:2] == (ours[first][0] + theirs[first][0][2:], ours[first][1])
    assert merged == {key: value for key, value in (ours | theirs).items() if key != first}
    assert path.read_bytes() == before


@pytest.mark.parametrize("content", [None, b"", b"junk" * 999, "cut"])
def test_a_file_that_cannot_be_merged_changes_nothing(records, tmp_path, content):
    before, path = contents(records), tmp_path / "other.sqlite"
    if content == "cut":
        with Records(path) as other:
            add_study(other, "w", range(400))
        content = path.read_bytes()[:50_000]
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(Error, match=r"other\.sqlite"):
        merging.merge(records, path)
    assert (contents(records), path.exists()) == (before, content is not None)
