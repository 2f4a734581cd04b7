"""Running a whole model, and checking its values."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

from remote_tune.api.models.accuracy import accuracy_on
from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.execution import Executor, by_file_name
from remote_tune.api.models.fastest import move_to_fastest, settled_on
from remote_tune.api.models.inputs import Samples, SampleSource, given_inputs
from remote_tune.api.models.results import LayerTime, ModelResult
from remote_tune.api.session import Session
from remote_tune.checking.cases import Case
from remote_tune.checking.verdict import Verdict, check_model
from remote_tune.graph.model import Model
from remote_tune.graph.naming import main_origin, own_origins
from remote_tune.lowering.arithmetic import computes_in
from remote_tune.lowering.compiling import Compiled
from remote_tune.records.entries import ModelRun
from remote_tune.records.store import Records
from remote_tune.schedules.limits import Target
from remote_tune.tuning.data import run_limit_s
from remote_tune.tuning.model.choices import study_of
from remote_tune.tuning.results import Execution
from remote_tune.workloads.base import Array

RUNTIME_START_S = 60.0


def run_model(
    session: Session,
    model: Model | DropIn,
    inputs: Mapping[str, Any] | None = None,
    *,
    samples: SampleSource | Samples | None = None,
    check: bool = True,
) -> ModelResult:
    """Run as tuning chose, or with each layer's best record. Missing inputs are made up.

    The outputs are checked against ONNX Runtime or LiteRT on the model's file; missing inputs
    are also tried in other ranges, and sizes across theirs. A mismatch raises Error, and names the
    first operator that differs. A model with state starts from its first. An input may be the
    path of a photo or a frame. With `samples`, the result has the error over them, and the first
    gives any input that is missing.
    """
    if samples is not None:
        each = samples if isinstance(samples, Samples) else Samples(model, samples, session.notify)
        result = run_model(session, model, {**each[0], **(inputs or {})}, check=check)
        return dataclasses.replace(result, accuracy=accuracy_on(session, model, each))
    if isinstance(model, DropIn):
        return run_parts(session, model, inputs, functools.partial(run_model, session, check=check))
    result = run_unrecorded(session, model, inputs, check=check)
    _record(result)
    return result


def run_parts(
    session: Session,
    model: DropIn,
    inputs: Mapping[str, Any] | None,
    run: Callable[[Model, Mapping[str, Array]], ModelResult],
) -> ModelResult:
    """Run each part on the board, and the operators between them in their runtime here."""
    given = given_inputs(model, inputs)
    if not model.stayed:
        return run(model.parts[0], given)
    results, first = [], model.sample_inputs(given)
    with model.on_host() as host, settled_on(session, model.largest):
        known = {**first, **model.front.imported.fixed}
        for part in model.parts:
            own = host.compute(list(part.inputs), known)
            results.append(run(part, own))
            known |= own | results[-1].outputs
        outputs = host.compute(model.outline.outputs, known)
        note = host.note({**first, **model.front.imported.fixed})
    worst = max(results, key=lambda x: (x.checked_against is None, x.error))
    total_ms = sum(row.time_ms for x in results for row in x.layers) or 1.0
    rows = (
        dataclasses.replace(row, share=row.time_ms / total_ms) for x in results for row in x.layers
    )
    notes = (
        note,
        "the times here are our parts' alone",
        *(n for x in results for n in x.tuning_notes),
    )
    return dataclasses.replace(
        results[model.parts.index(model.largest)],
        latency_ms=sum(x.latency_ms for x in results),
        open_ms=sum(x.open_ms for x in results),
        launches=sum(x.launches for x in results),
        outputs=outputs,
        verdict=worst.verdict,
        layers=tuple(rows),
        random_inputs=tuple(name for name in first if name not in given),
        tuning_notes=tuple(dict.fromkeys(notes)),
        sizes={
            model.front.dimensions[n].name: x
            for n, x in sorted(model.front.sizes_of(first).items())
        },
        inputs=first,
    )


def run_unrecorded(
    session: Session,
    model: Model | DropIn,
    inputs: Mapping[str, Any] | None = None,
    *,
    check: bool = True,
) -> ModelResult:
    """Run as `run_model` does, but store no times."""
    if isinstance(model, DropIn):
        return run_parts(
            session, model, inputs, functools.partial(run_unrecorded, session, check=check)
        )
    given = given_inputs(model, inputs)
    move_to_fastest(session, model)
    execute = Executor(session, model)
    inputs, entry, compiled, done = execute.first_run(given)
    made_up = tuple(name for name in model.inputs if name not in given)
    verdict = Verdict.unchecked("no check was asked for")
    if check:
        first = Case.of(model, inputs, by_file_name(model, done), execute)
        first = dataclasses.replace(first, is_made_up=bool(made_up))
        limit_s = RUNTIME_START_S + run_limit_s(execute.compiled(0).operations)
        verdict = check_model(model, first, given, session.device, execute, limit_s)
    return ModelResult(
        entry,
        session.target,
        done.measurement.wall_ms,
        {name: x for name, x in done.outputs.items() if name in model.output_names},
        verdict,
        _layer_times(compiled, done, session.target),
        sum(not launch.setup for launch in compiled.program.launches),
        done.measurement.open_ms,
        made_up,
        compiled.notes,
        {model.dimensions[n].name: size for n, size in sorted(model.sizes_of(inputs).items())},
        inputs,
    )


def _layer_times(compiled: Compiled, done: Execution, target: Target) -> tuple[LayerTime, ...]:
    times = [0.0] * len(compiled.layers)
    for launch, report in zip(compiled.program.launches, done.measurement.launches, strict=True):
        if times:  # a model whose outputs are all empty may still keep state
            times[int(launch.label)] += report.time_ms
    total = sum(times) or 1.0
    facts = zip(
        compiled.layers, own_origins(compiled.layers), times, compiled.schedules, strict=True
    )
    return tuple(
        LayerTime(
            str(dataclasses.replace(layer, origins=origins)),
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
            names, verdict = tuple(row.name for row in result.layers), result.verdict
            facts = time.time(), names, verdict.text, verdict.against or "", result.sizes
            records.set_model_run(study, ModelRun(result.latency_ms, layers, *facts))
