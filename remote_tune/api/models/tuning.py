"""Tuning a model, and what that returns."""

import itertools
import operator
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.fastest import move_to_fastest
from remote_tune.api.models.inputs import given_inputs
from remote_tune.api.models.results import ModelResult
from remote_tune.api.models.running import run_model, run_parts
from remote_tune.api.session import Session, budget_for
from remote_tune.cards import Card, Rows, counted
from remote_tune.graph.model import Model
from remote_tune.lowering.options import DENSE_LAYOUT, GraphOption, layer_key
from remote_tune.records.entries import ModelChoice
from remote_tune.records.speedup import Speedup
from remote_tune.tuning.model.choices import shared_packings
from remote_tune.tuning.model.job import ModelJob
from remote_tune.tuning.results import TuneResult, disturbance_rows, figure
from remote_tune.workloads.base import Array

FAILURES_SHOWN = NOTES_SHOWN = 3
LEAST_TIME_S = 0.001


class ModelTuning(Card, list[TuneResult]):
    """A result for each distinct layer, and what became of the whole model.

    `run` is the model as it is now compiled, or None if it cannot run. The times are None unless
    the whole model was timed with its defaults and its best, in turns. With several entry points,
    they are the largest's, and `entries` has a ModelTuning for each.
    """

    def __init__(
        self,
        results: Iterable[TuneResult],
        model: Model,
        run: ModelResult | None = None,
        choice: ModelChoice | None = None,
        notes: Sequence[str] = (),
        entries: Sequence["ModelTuning"] = (),
    ) -> None:
        super().__init__(results)
        self.entries, self._choice = tuple(entries), choice
        self.model, self.run, self.notes = model, run, tuple(notes)
        self.default_ms: float | None = choice.default_ms if choice else None
        self.best_ms: float | None = choice.latency_ms if choice else None
        self.speedup: Speedup | None = choice.speedup if choice else None
        options = choice.options if choice else frozenset()
        self._dense = ["a dense layout"] if DENSE_LAYOUT in options else []
        self._by_option = {
            option.replace("_", " "): sorted(layers)
            for option in GraphOption
            if (layers := {str(x) for x in model.layers if (option, layer_key(x)) in options})
        }
        each = (f"{words}: {x}" for words, layers in self._by_option.items() for x in layers)
        self.forms = (*self._dense, *each)  # the graph options, in words

    def to_json(self) -> dict[str, Any]:
        return {
            "default_ms": figure(self.default_ms),
            "best_ms": figure(self.best_ms),
            "speedup": self.speedup and self.speedup.to_json(),
            "forms": list(self.forms),
            "notes": list(self.notes),
            "entries": [{"bounds": _bounds(x.model), **x.to_json()} for x in self.entries],
        }

    def card(self) -> tuple[str, Rows]:
        title = f"{counted(len(self), 'workload')} of {self.model}"
        outcomes = sum((Counter(result.outcomes) for result in self), Counter())
        counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        trials, new = sum(r.trials for r in self), sum(r.new_trials for r in self)
        wall_s = sum(max((x.wall_s for x in each), default=0) for each in self.entries or [self])
        searched = sum(result.trials > 1 for result in self)
        some = f"; {searched} had enough to gain to be searched" if 0 < searched < len(self) else ""
        rows = [("trials", f"{trials} ({new} new) in {wall_s:.0f} s: {counts or 'none'}{some}")]
        for x in self.entries or [self]:
            if x.best_ms and x.default_ms and x.speedup:
                times = f"{x.best_ms:.4g} ms against {x.default_ms:.4g} ms"
                gain = x.speedup.text("the defaults'")
                where = f", {_up_to(x.model)}" if self.entries and x.model.dimensions else ""
                rows.append(("whole", f"{times}: {gain}{where}"))
        if self.forms:
            each = (
                f"{x} for {counted(len(y), 'kind')} of layer" for x, y in self._by_option.items()
            )
            rows.append(("chosen", ", ".join([*each, *self._dense])))
        rows += disturbance_rows(sum(result.disturbed for result in self), self.speedup)
        failed = [result for result in self if result.trials and result.best_ms is None]
        for result in failed[:FAILURES_SHOWN]:
            cause = "".join(f"\n{x.outcome}: {x.message}" for x in result.failures[:1])
            rows.append(("failed", f"`{result.workload}` has no right result{cause}"))
        if len(failed) > FAILURES_SHOWN:
            rows.append(("", f"and {len(failed) - FAILURES_SHOWN} more workloads"))
        of_layers = list(dict.fromkeys(note for result in self for note in result.notes))
        return title, rows + [("note", note) for note in (*self.notes, *of_layers[:NOTES_SHOWN])]


def _bounds(model: Model) -> dict[str, int]:
    return {dimension.name: dimension.high for dimension in model.dimensions}


def _up_to(entry: Model) -> str:
    return "up to " + ", ".join(f"{name} {n}" for name, n in _bounds(entry).items())


def tune_model(
    session: Session,
    model: Model | DropIn,
    *,
    inputs: Mapping[str, Any] | None = None,
    check: bool = True,
    **options: Any,
) -> ModelTuning:
    """Tune the layers, and store what is fastest as a whole for `run_model` and exports to use.

    The options are those of `Session.tune_all`. The model is run and checked as by `run_model`,
    before and after, and `time_s` counts that too. Entry points share the budget.
    """
    options["started"] = options.get("started") or time.monotonic()
    given = given_inputs(model, inputs)
    if isinstance(model, DropIn):
        return _tune_parts(session, model, given, check, options)
    move_to_fastest(session, model)
    if not model.workloads:
        return ModelTuning([], model, run_model(session, model, given, check=check))
    if len(model.entries) == 1:
        return _tune_entry(session, model.entries[0], given, check, options)
    own, each = model.entry_for(given), list[ModelTuning]()
    fixed = {name: x for name, x in given.items() if not model.sizes_of({name: x})}
    for entry, terms in _shared_budget(model.entries, options):
        each.append(_tune_entry(session, entry, given if entry is own else fixed, check, terms))
    ran = each[model.entries.index(own)].run
    notes = dict.fromkeys(
        x if all(x in other.notes for other in each) else f"{_up_to(y.model)}, {x}"
        for y in each
        for x in y.notes
    )
    return ModelTuning(itertools.chain(*each), model, ran, each[0]._choice, list(notes), each)


def _tune_parts(
    session: Session,
    model: DropIn,
    given: Mapping[str, Array],
    check: bool,
    options: dict[str, Any],
) -> ModelTuning:
    budgets, each = _shared_budget(model.parts, options), list[ModelTuning]()

    def tune(part: Model, inputs: Mapping[str, Array]) -> ModelResult:
        each.append(tune_model(session, part, inputs=inputs, check=check, **next(budgets)[1]))
        return each[-1].run or run_model(session, part, inputs, check=check)

    ran = run_parts(session, model, given, tune)
    largest, notes = (
        each[model.parts.index(model.largest)],
        dict.fromkeys(x for y in each for x in y.notes),
    )
    entries = [entry for x in each for entry in x.entries or [x]]
    return ModelTuning(
        itertools.chain(*each),
        largest.model,
        ran,
        largest._choice,
        list(notes),
        entries if entries[1:] else (),
    )


def _shared_budget(
    models: Sequence[Model], options: dict[str, Any]
) -> Iterator[tuple[Model, dict[str, Any]]]:
    """Give each entry point or part an even share of the time left, and trials by its workloads.

    The largest entry point comes first: the others must pack their weights as it does.
    """
    counts = [len(set(x.workloads)) for x in models]
    budget, started = (
        budget_for(options.get("trials"), options.get("time_s"), sum(counts) or 1),
        options["started"],
    )
    for number, entry in enumerate(models):
        terms = options | {"started": time.monotonic() if number else started}
        if options.get("trials") and counts[number]:
            ends = (
                int(budget.trials) * sum(counts[:n]) // sum(counts) for n in (number + 1, number)
            )
            terms["trials"] = operator.sub(*ends)
        if options.get("time_s"):
            left_s = started + budget.seconds - terms["started"]
            terms["time_s"] = max(left_s / (len(counts) - number), LEAST_TIME_S)
        yield entry, terms


def _tune_entry(
    session: Session, model: Model, given: Mapping[str, Array], check: bool, options: dict[str, Any]
) -> ModelTuning:
    packings = shared_packings(model, session.target)
    with session.job(model.workloads, packings=packings, **options) as job, job.interruptible():
        tuning = ModelJob(job, model, given, lambda: run_model(session, model, given, check=check))
        ran = tuning.run()
        return ModelTuning(job.results(), model, ran, tuning.choice, tuning.notes)
