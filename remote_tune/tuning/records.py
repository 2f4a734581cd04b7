"""Every trial, in SQLite. Each is committed as it ends, and several jobs may write at once."""

import contextlib
import json
import sqlite3
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from remote_tune.protocol import wire
from remote_tune.protocol.devices import Device
from remote_tune.protocol.errors import Error
from remote_tune.protocol.folders import data_folder
from remote_tune.protocol.trial import Measurement, Outcome, Sensors
from remote_tune.search.space import Config

APPLICATION_ID = 0x52544E45  # "RTNE"
MIGRATIONS = [(Path(__file__).parent / "schema.sql").read_text("utf-8")]  # one for each version
BUSY_LIMIT_S = 60.0


@dataclass(frozen=True)
class Study:
    id: int
    workload: str
    device: Device
    threads: int


@dataclass(frozen=True)
class Record:
    template: str
    revision: int
    config: Config
    measurement: Measurement
    group_limit: int = 0
    program: str = ""
    board: str = ""
    sensors: Sensors = field(default_factory=Sensors)
    recorded_at: float = field(default_factory=time.time)

    @property
    def key(self) -> tuple[str, int, str]:
        return self.template, self.revision, json.dumps(self.config, sort_keys=True)


_SAME_TRIAL = "study = ? AND template = ? AND revision = ? AND config = ?"


class Records:
    """Methods raise Error, and leave the file as it was, if it cannot be read or written."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or data_folder() / "records.sqlite"
        with self._explained():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self.path, BUSY_LIMIT_S, isolation_level=None)
            self._db.row_factory = sqlite3.Row
            try:
                self._open()
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> "Records":
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def study(self, workload: str, device: Device, threads: int) -> Study:
        """Creates it if it is new."""
        key = (workload, device.identity, threads)
        with self._explained():
            self._db.execute(
                "INSERT OR IGNORE INTO studies VALUES (NULL, ?, ?, ?, ?)",
                (*key, wire.dumps(device)),
            )
        study = self.find(workload, device, threads)
        assert study
        return study

    def find(self, workload: str, device: Device, threads: int) -> Study | None:
        key = (workload, device.identity, threads)
        return next(
            iter(self._studies("WHERE workload = ? AND device = ? AND threads = ?", key)), None
        )

    def studies(self, workload: str | None = None) -> list[Study]:
        if workload is None:
            return self._studies("ORDER BY id", ())
        return self._studies("WHERE workload = ? ORDER BY id", (workload,))

    def add(self, study: Study, record: Record) -> None:
        """If another job has stored the same configuration, its record stands."""
        m, sensors = record.measurement, record.sensors
        values = (
            *(study.id, *record.key, m.outcome.value, m.latency_ms, m.message),
            *(json.dumps(m.samples_ms), record.group_limit, record.program, record.board),
            *(sensors.clock_mhz, sensors.governor, sensors.temperature_c, sensors.throttled),
            record.recorded_at,
        )
        with self._explained():
            marks = ", ".join("?" * len(values))
            self._db.execute(f"INSERT OR IGNORE INTO trials VALUES (NULL, {marks})", values)

    def disqualify(self, study: Study, record: Record, failure: Measurement) -> None:
        """A trial that passed once has failed since, and must never be chosen."""
        with self._explained():
            self._db.execute(
                "UPDATE trials SET outcome = ?, message = ?, latency_ms = NULL, samples_ms = '[]' "
                f"WHERE {_SAME_TRIAL}",
                (failure.outcome.value, failure.message, study.id, *record.key),
            )

    def crown(
        self, study: Study, record: Record, samples: Sequence[float], default: Sequence[float]
    ) -> None:
        with self._explained():
            self._db.execute(
                "INSERT OR REPLACE INTO winners "
                "SELECT study, id, (SELECT max(id) FROM trials), ?, ? "
                f"FROM trials WHERE {_SAME_TRIAL}",
                (json.dumps(samples), json.dumps(default), study.id, *record.key),
            )

    def trials(self, study: Study) -> Iterator[Record]:
        return self._records("SELECT * FROM trials WHERE study = ? ORDER BY id", study.id)

    def ranked(self, study: Study) -> Iterator[Record]:
        """Right results, best first: a re-measured winner outranks the trials that it beat."""
        select = "SELECT * FROM trials WHERE study = ? AND latency_ms IS NOT NULL"
        with self._explained():
            won = self._db.execute("SELECT * FROM winners WHERE study = ?", (study.id,)).fetchone()
            latency_ms = statistics.median(json.loads(won["samples_ms"])) if won else None
        if won:
            newer = f"{select} AND latency_ms < ? AND +id > ? ORDER BY latency_ms"
            yield from self._records(newer, study.id, latency_ms, won["newest_trial"])
            yield from self._records(f"{select} AND id = ?", study.id, won["trial"])
        yield from self._records(f"{select} ORDER BY latency_ms", study.id)

    def _studies(self, condition: str, values: tuple[object, ...]) -> list[Study]:
        with self._explained():
            return [
                Study(row["id"], row["workload"], wire.loads(Device, row["report"]), row["threads"])
                for row in self._db.execute(f"SELECT * FROM studies {condition}", values)
            ]

    def _records(self, query: str, *values: object) -> Iterator[Record]:
        with self._explained():
            for row in self._db.execute(query, values):
                samples = tuple(json.loads(row["samples_ms"]))
                sensors = (row[name] for name in ("clock_mhz", "governor", "temperature_c"))
                yield Record(
                    row["template"],
                    row["revision"],
                    json.loads(row["config"]),
                    Measurement(Outcome(row["outcome"]), row["message"], samples),
                    row["group_limit"],
                    row["program"],
                    row["board"],
                    Sensors(*sensors, throttled=bool(row["throttled"])),  # type: ignore[misc]
                    row["recorded_at"],
                )

    def _open(self) -> None:
        if self._version() < len(MIGRATIONS):
            self._migrate()
        deadline = time.monotonic() + BUSY_LIMIT_S
        while True:
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # this one statement ignores the time-out
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._db.execute("PRAGMA synchronous = NORMAL")
        self._db.execute("PRAGMA foreign_keys = ON")

    def _version(self) -> int:
        version, owner, tables = self._db.execute(
            "SELECT user_version, application_id, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_user_version, pragma_application_id"
        ).fetchone()
        if version > len(MIGRATIONS):
            raise Error(
                f"{self.path} is from a newer release (format {version}): upgrade remote-tune"
            )
        if tables and owner != APPLICATION_ID:
            raise Error(f"{self.path} is not a records file: move it away")
        return int(version)

    def _migrate(self) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            for script in MIGRATIONS[self._version() :]:  # another job may have been quicker
                statement = ""
                for line in script.splitlines(keepends=True):
                    if sqlite3.complete_statement(statement := statement + line):
                        self._db.execute(statement)
                        statement = ""
            self._db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self._db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            raise Error(
                f"cannot use the records in {self.path} ({error}): "
                "check that its disk is not full, and can be written to"
            ) from None
        except (sqlite3.DatabaseError, ValueError) as error:
            raise Error(
                f"the records in {self.path} are damaged ({error}): "
                "move the file away, or restore it from a backup"
            ) from None
