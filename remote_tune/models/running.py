"""Tuning a model's layers, and running it whole."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remote_tune.models.compiling import Compiled, compile_model
from remote_tune.models.layers import describe
from remote_tune.models.model import Model
from remote_tune.protocol.errors import Error
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.limits import Target
from remote_tune.tuning import history
from remote_tune.tuning.cards import Card, Rows, html_table
from remote_tune.tuning.case import run_limit_s
from remote_tune.tuning.entries import ModelRun
from remote_tune.tuning.records import Records
from remote_tune.tuning.results import TuneResult, device_fields, figure, target_text
from remote_tune.tuning.session import Session
from remote_tune.workloads.arrays import checked_arrays
from remote_tune.workloads.base import Array


@dataclass(frozen=True)
class LayerTime:
    layer: str
    time_ms: float  # timed alone
    share: float
    schedule: str  # tuned, default or generic


@dataclass(frozen=True)
class ModelResult(Card):
    """A whole model's checked outputs."""

    model: Model
    target: Target
    latency_ms: float
    outputs: dict[str, Array]
    error: float  # the largest, as a share of the largest right value; for float16, from float32
    layers: tuple[LayerTime, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model.name,
            **device_fields(self.target.device),
            "threads": self.target.threads,
            "latency_ms": figure(self.latency_ms),
            "error": figure(self.error),
            "notes": self.model.notes,
            "layers": [
                {**vars(row), "time_ms": figure(row.time_ms), "share": round(row.share, 4)}
                for row in self.layers
            ],
        }

    def card(self) -> tuple[str, Rows]:
        against = "the float32 model" if self.model.original else "the reference"
        return self.model.name, [
            ("device", target_text(self.target)),
            ("latency", f"{self.latency_ms:.4g} ms, end to end"),
            ("error", f"{self.error:.2g} of the largest output, against {against}"),
            *(("note", note) for note in self.model.notes),
        ]

    def __str__(self) -> str:
        lines = (f"{ms:>9} {share:>6}  {how:9}{layer}" for ms, share, how, layer in self._table())
        return "\n".join([*lines, "", super().__str__()])

    def _repr_html_(self) -> str:
        headings, *rows = self._table()
        return super()._repr_html_() + html_table(rows, headings)

    def _table(self) -> list[tuple[str, str, str, str]]:
        rows = ((f"{r.time_ms:.3f}", f"{r.share:.1%}", r.schedule, r.layer) for r in self.layers)
        return [("ms", "share", "schedule", "layer"), *rows]


def assemble_best(model: Model, target: Target) -> Compiled:
    with Records() as records:
        return compile_model(
            model, target, lambda w: history.best_candidate(records, Candidates(w, target))
        )


def run_model(
    session: Session, model: Model, inputs: Mapping[str, Any] | None = None
) -> ModelResult:
    """Run with each layer's best record, and check the outputs. Missing inputs are random."""
    given = checked_arrays(inputs or {}, [tensor for tensor in model.tensors if tensor.is_given])
    arrays = {**model.sample_inputs(), **given}
    assembly = assemble_best(model, session.target)
    limit_s = run_limit_s(sum(workload.flops for workload in model.workloads))
    done = session.execute(
        assembly.program, {**arrays, **assembly.constants}, timeout_s=limit_s, by_launch=True
    )
    if done.latency_ms is None:
        raise Error(f"{model} ended with {done.outcome}: {done.message}")

    times = [0.0] * len(assembly.layers)
    for launch, report in zip(assembly.program.launches, done.measurement.launches, strict=True):
        times[int(launch.label)] += report.time_ms
    rows = tuple(
        LayerTime(describe(layer), time_ms, time_ms / sum(times), schedule)
        for layer, time_ms, schedule in zip(assembly.layers, times, assembly.schedules, strict=True)
    )
    # Two models may share a file's name, and one file may be given other shapes.
    form = hashlib.sha256(repr([model.tensors, *(r.layer for r in rows)]).encode()).hexdigest()
    with Records() as records:
        if records.writable:
            name = f"model {model.name} {form[:12]}"
            study = records.study(name, session.device, session.threads)
            layers = tuple((row.layer, row.time_ms, row.schedule) for row in rows)
            records.set_model_run(study, ModelRun(done.latency_ms, layers))
    return ModelResult(model, session.target, done.latency_ms, done.outputs, math.nan, rows)


def tune_model(session: Session, model: Model, **options: Any) -> list[TuneResult]:
    """Tune each distinct layer, with the options of `Session.tune_all`.

    The whole model is compiled first, so that nothing is tuned for one that cannot run.
    """
    compile_model(model, session.target, lambda w: (history.default_of(w, session.target), False))
    return session.tune_all(model.workloads, **options) if model.workloads else []
