import contextlib
import dataclasses
import itertools
import resource
import signal
import sqlite3
import subprocess
import sys

import pytest

from remote_tune import Error, Outcome
from remote_tune.devices.profiles import load_profile
from remote_tune.program.trial import Measurement, Sensors
from remote_tune.records.entries import Record
from remote_tune.records.merging import merge
from remote_tune.records.store import Records

GPU = load_profile("rk3399").board.devices[0]

WRITER = """
import sys
from tests.records.test_store import GPU, Records, record
with Records() as records:
    study = records.study("w", GPU, 1)
    for n in range(int(sys.argv[1]), int(sys.argv[2])):
        records.add(study, record(n, 1.0))
        print(n, flush=True)
"""


def record(number, latency_ms):
    measurement = Measurement(Outcome.OK, samples_ms=(latency_ms,))
    return Record(
        "t", 1, {"n": number}, measurement, 64, "hash", "rock", Sensors(800, "x", 50, True)
    )


def writer(first, last, **options):
    command = [sys.executable, "-c", WRITER, str(first), str(last)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def numbers():
    with Records() as records:
        return sorted(r.config["n"] for r in records.trials(records.study("w", GPU, 1)))


def test_a_record_comes_back_whole(home):
    with Records() as records:
        records.add(records.study("w'; --", GPU, 2), stored := record(1, 2.5))
    with Records() as records:
        (study,) = records.studies()
        assert (study.workload, study.device, study.threads) == ("w'; --", GPU, 2)
        assert list(records.trials(study)) == [stored]


def test_a_winner_outranks_lucky_trials_until_a_newer_one_beats_it(home):
    with Records() as records:
        study = records.study("w", GPU, 1)

        def best():
            return next(records.ranked(study)).config["n"]

        for number, latency_ms in enumerate([3.0, 1.0, 2.0]):
            records.add(study, record(number, latency_ms))
        assert best() == 1
        records.set_winner(study, record(2, 2.0), [2.1], [3.0])
        records.add(study, record(3, 2.2))
        assert best() == 2
        records.add(study, record(4, 1.5))
        assert best() == 4
        records.disqualify(study, record(4, 1.5), Measurement(Outcome.WRONG_RESULT))
        assert best() == 2


def test_jobs_that_write_at_once_are_all_kept_and_none_twice(home):
    writers = [writer(first, first + 300) for first in (0, 200, 400)]
    assert [w.communicate()[1] for w in writers] == [""] * 3
    assert numbers() == list(range(700))


def test_a_full_disk_is_one_clear_error_and_keeps_what_was_written(home):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    written, errors = writer(0, 10**5, preexec_fn=small_disk).communicate()
    assert "check that its disk is not full" in errors.splitlines()[-1]
    assert numbers() == [int(line) for line in written.split()] != []


def newer(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def foreign(path):
    path.unlink()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE other (x)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b"junk" * 999), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "damaged"),
        (newer, "from a newer release"),
        (foreign, "not a records file"),
    ],
)
def test_a_file_that_cannot_be_read_is_left_as_it_was(home, spoil, cause):
    assert numbers() == []
    path = home / "records.sqlite"
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(Error, match=cause):
        numbers()
    assert path.read_bytes() == before


def test_only_a_cleaner_timing_replaces_a_record_whether_added_or_merged(home, tmp_path):
    def timing(number, latency_ms, disturbed):
        return dataclasses.replace(record(number, latency_ms), disturbed=disturbed)

    pairs = list(enumerate(itertools.product([False, True], repeat=2)))
    with Records() as ours, Records(tmp_path / "theirs.sqlite") as theirs:
        added, merged = ours.study("added", GPU, 1), ours.study("merged", GPU, 1)
        for number, (first, second) in pairs:
            ours.add(added, timing(number, 9.0, first))
            ours.add(merged, timing(number, 9.0, first))
            ours.add(added, timing(number, 1.0, second))
            theirs.add(theirs.study("merged", GPU, 1), timing(number, 1.0, second))
        assert merge(ours, theirs.path) == 0
        for study in (added, merged):
            found = [(r.measurement.latency_ms, r.disturbed) for r in ours.trials(study)]
            assert found == [(9.0, False), (9.0, False), (1.0, False), (9.0, True)]
