"""Trials as CSV, and as the T4 JSON that Kernel Tuner writes."""

import csv
import datetime
import io
import json
from collections.abc import Sequence
from typing import Any

from remote_tune.cards import printable
from remote_tune.errors import UsageError
from remote_tune.program.trial import Outcome
from remote_tune.records.entries import Record, Study
from remote_tune.records.store import Records
from remote_tune.tuning.results import device_fields

T4_VERSION = "1.0.0"
INVALIDITY = {
    Outcome.OK: "correct",
    Outcome.WRONG_RESULT: "correctness",
    Outcome.COMPILE_ERROR: "compile",
    Outcome.OUT_OF_RESOURCES: "runtime",
    Outcome.TIMEOUT: "timeout",
    Outcome.CRASH: "runtime",
}
COLUMNS = (
    *("study", "workload", "device", "kind", "simulated", "timed_on", "threads"),
    *("template", "revision", "outcome", "latency_ms", "message", "board"),
    *("clock_mhz", "governor", "temperature_c", "throttled", "recorded_at", "disturbed", "cold"),
)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _timestamp(record: Record) -> str:
    return datetime.datetime.fromtimestamp(record.recorded_at, datetime.UTC).isoformat()


def _study_fields(study: Study) -> dict[str, Any]:
    return {"workload": study.workload, **device_fields(study.device), "threads": study.threads}


def trial_fields(record: Record) -> dict[str, Any]:
    measurement = record.measurement
    return {
        "template": record.template,
        "revision": record.revision,
        "config": record.config,
        "outcome": measurement.outcome.value,
        "latency_ms": measurement.latency_ms,
        "message": measurement.message,
        "board": record.board,
        **{name: value or None for name, value in vars(record.sensors).items()},
        "throttled": record.sensors.throttled,
        "disturbed": record.disturbed,
        "cold": record.cold,
        "recorded_at": _timestamp(record),
    }


def _cell(value: Any) -> Any:
    """A spreadsheet would run a driver's message that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(FORMULA_STARTS) + printable(value)


def as_csv(records: Records, studies: Sequence[Study]) -> str:
    rows = []
    for study in studies:
        shared = {"study": study.id, **_study_fields(study)}
        for record in records.trials(study):
            row = shared | trial_fields(record)
            row |= {f"config.{name}": value for name, value in row.pop("config").items()}
            rows.append({name: _cell(value) for name, value in row.items()})
    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys([*COLUMNS, *(k for row in rows for k in row)])))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _t4_result(record: Record, name_template: bool) -> dict[str, Any]:
    measurement = record.measurement
    template = {"template": record.template} if name_template else {}
    time = {"name": "time", "value": measurement.latency_ms, "unit": "ms"}
    return {
        "timestamp": _timestamp(record),
        "configuration": template | record.config,
        "times": {"runtimes": measurement.samples_ms},
        "invalidity": INVALIDITY[measurement.outcome],
        "correctness": int(measurement.outcome is Outcome.OK),
        # Kernel Tuner 1.1's schema takes numbers only, so a failure has no measurement.
        "measurements": [time] if measurement.latency_ms else [],
        "objectives": ["time"],
    }


def as_t4(records: Records, studies: Sequence[Study]) -> str:
    if len(studies) != 1:
        raise UsageError("a T4 file holds one study: give its id, from `remote-tune records list`")
    trials = list(records.trials(studies[0]))
    several = len({record.template for record in trials}) > 1
    results = [_t4_result(record, several) for record in trials]
    metadata = {"timeunit": "milliseconds", **_study_fields(studies[0])}
    return (
        json.dumps({"schema_version": T4_VERSION, "metadata": metadata, "results": results}) + "\n"
    )


FORMATS = {"csv": as_csv, "t4": as_t4}
