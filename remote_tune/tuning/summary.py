"""What the user is told of one workload's tuning: its winner, its failures and some notes."""

from collections import Counter

from remote_tune.errors import option
from remote_tune.program.trial import Outcome
from remote_tune.tuning import watchdog
from remote_tune.tuning.results import Failure, TuneResult
from remote_tune.tuning.task import Task


def result_of(
    task: Task, wall_s: float, time_s: dict[str, float], is_out_of_time: bool
) -> TuneResult:
    best, best_ms, default_ms = task.standing()
    failures = [
        Failure(task.candidates[row], record.measurement.outcome, record.measurement.message)
        for row, record in task.done.items()
        if record.measurement.outcome is not Outcome.OK
    ]
    notes = list(task.by_default.notes)
    if is_out_of_time and len(task.done) == 1 and not (task.exhausted or task.place):
        cure = f"Give a longer {option('time_s')}"
        notes.append(f"nothing was searched: the time allowed only the default. {cure}")
    if best in task.done and (limit := task.done[best].group_limit):
        notes.append(f"the driver allows this kernel work-groups of at most {limit}")
    if best is not None and task.runs_whole:
        device = task.candidates.target.device
        slowest_ms = max(r.measurement.latency_ms or 0.0 for r in task.done.values())
        of_best = watchdog.warnings(device, best_ms, "the best")
        notes += of_best or watchdog.warnings(device, slowest_ms, "the slowest trial")
    return TuneResult(
        workload=task.candidates.workload,
        target=task.candidates.target,
        trials=len(task.done),
        new_trials=task.new_trials,
        outcomes=dict(Counter(r.measurement.outcome for r in task.done.values()).most_common()),
        failures=tuple(failures),
        notes=tuple(notes),
        default_ms=default_ms,
        best_ms=best_ms,
        winner=None if best is None else task.as_launched(best),
        confirmed=bool(task.conclusion),
        throttled=sum(record.sensors.throttled for record in task.done.values()),
        wall_s=wall_s,
        curve=tuple(task.curve),
        time_s=time_s,
        speedup=task.conclusion.speedup if task.conclusion else None,
        disturbed=sum(record.disturbed for record in task.done.values()),
    )
