"""Running a whole model, and checking its values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from remote_tune.api.session import Session
from remote_tune.errors import Error
from remote_tune.models.arithmetic import computes_in
from remote_tune.models.checking.verdict import Verdict, check_model
from remote_tune.models.choices import assemble_best, study_of
from remote_tune.models.compiling import Compiled
from remote_tune.models.fastest import move_to_fastest
from remote_tune.models.layers import describe
from remote_tune.models.model import Model
from remote_tune.models.naming import main_origin, own_origins
from remote_tune.models.results import LayerTime, ModelResult
from remote_tune.records.entries import ModelRun
from remote_tune.records.store import Records
from remote_tune.schedules.limits import Target
from remote_tune.tuning.data import run_limit_s
from remote_tune.tuning.results import Execution
from remote_tune.workloads.arrays import checked_arrays
from remote_tune.workloads.base import Array

RUNTIME_START_S = 60.0


def run_model(
    session: Session, model: Model, inputs: Mapping[str, Any] | None = None, *, check: bool = True
) -> ModelResult:
    """Run as tuning chose, or with each layer's best record. Missing inputs are random.

    The outputs are checked against ONNX Runtime or LiteRT on the model's file. A mismatch raises
    Error, and names the first operator that differs.
    """
    given = checked_arrays(inputs or {}, [tensor for tensor in model.tensors if tensor.is_given])
    arrays = {**model.sample_inputs(), **given}
    move_to_fastest(session, model)
    compiled = assemble_best(model, session.target)
    done = _execute(session, str(model), compiled, arrays, by_launch=True)
    verdict = Verdict.unchecked("no check was asked for")
    if check:
        verdict = _check(session, model, arrays, done.outputs, run_limit_s(compiled.operations))
    measurement = done.measurement
    result = ModelResult(
        model,
        session.target,
        measurement.wall_ms or measurement.latency_ms or 0.0,
        done.outputs,
        verdict,
        _layer_times(compiled, done, session.target),
        sum(not launch.setup for launch in compiled.program.launches),
        measurement.open_ms or None,
        tuple(name for name in arrays if name not in given),
    )
    _record(result)
    return result


def _execute(
    session: Session, subject: str, compiled: Compiled, inputs: Mapping[str, Array], **options: Any
) -> Execution:
    given = {**inputs, **compiled.constants}
    limit_s = run_limit_s(compiled.operations)
    done = session.execute(compiled.program, given, timeout_s=limit_s, **options)
    if done.latency_ms is None:
        raise Error(f"{subject} ended with {done.outcome}: {done.message}")
    return done


def _check(
    session: Session,
    model: Model,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    limit_s: float,
) -> Verdict:
    target = session.target

    def by_file_name(form: Model, results: Mapping[str, Array]) -> dict[str, Array]:
        return {
            x: results[name] for x, name in zip(form.imported.outputs, form.outputs, strict=True)
        }

    def execute(form: Model) -> dict[str, Array]:
        compiled, subject = (
            assemble_best(form, target, model),
            f"{model}, with its tensors exposed,",
        )
        return by_file_name(form, _execute(session, subject, compiled, inputs, samples=1).outputs)

    ours = by_file_name(model, outputs)
    return check_model(model, inputs, ours, session.device, execute, RUNTIME_START_S + limit_s)


def _layer_times(compiled: Compiled, done: Execution, target: Target) -> tuple[LayerTime, ...]:
    times = [0.0] * len(compiled.layers)
    for launch, report in zip(compiled.program.launches, done.measurement.launches, strict=True):
        times[int(launch.label)] += report.time_ms
    total = sum(times) or 1.0
    facts = zip(
        compiled.layers, own_origins(compiled.layers), times, compiled.schedules, strict=True
    )
    return tuple(
        LayerTime(
            describe(dataclasses.replace(layer, origins=origins)),
            time_ms,
            time_ms / total,
            schedule,
            main.name if (main := main_origin(origins)) else "",
            tuple(map(str, origins)),
            computes_in(layer, target),
        )
        for layer, origins, time_ms, schedule in facts
    )


def _record(result: ModelResult) -> None:
    with Records() as records:
        if records.writable:
            study = study_of(records, result.model, result.target)
            layers = tuple((row.layer, row.time_ms, row.schedule) for row in result.layers)
            records.set_model_run(study, ModelRun(result.latency_ms, layers))
