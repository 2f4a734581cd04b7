"""A model is compiled as timing it whole chose; until then, from its layers' best records.

The choice is keyed by the model's file and options, which no release changes. A release may change
its workloads and their templates, so each part of the choice is used only if it still applies.
"""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from remote_tune.cards import counted
from remote_tune.errors import Error
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.model import Model
from remote_tune.lowering.caching import compile_cached
from remote_tune.lowering.compiling import Compiled
from remote_tune.lowering.fit import check_fit, check_weights_fit, way_to_shrink
from remote_tune.lowering.joining import joined
from remote_tune.lowering.options import GraphOptions, layer_key
from remote_tune.records import history
from remote_tune.records.entries import Key, ModelChoice, Study
from remote_tune.records.store import Records
from remote_tune.schedules.candidates import Candidate, Candidates, Packing
from remote_tune.schedules.limits import Target
from remote_tune.workloads.base import Workload
from remote_tune.workloads.conv2d import Conv2d
from remote_tune.workloads.matmul import Matmul
from remote_tune.workloads.parsing import parse_operator

KEY_LENGTH = 16  # before 0.3.0 a key had 12 digits, and no later release can compute it
LEAST_LIKENESS = 0.5
MIN_SHARED_BYTES = 8 << 10


@dataclass(frozen=True)
class StoredPlan:
    """What the records hold for a model, as far as it still applies."""

    schedules: dict[Workload, tuple[Candidate, bool]]  # and whether a search found it
    options: GraphOptions
    replaced: dict[Workload, Key]  # for a new workload, the schedule of the nearest that is gone
    loss: str  # what no longer applies, in words; or ""


def model_key(model: Model) -> str:
    """Hash the architecture and the options. New weights, or another file name, keep the key."""
    imported = model.imported
    # A fixed flag or size can choose among a graph's branches.
    fixed = [x.item() for x in imported.fixed.values() if x.size == 1 and x.dtype.kind != "f"]
    ends = [x.shape for x in imported.inputs.values()], list(imported.outputs)
    facts: list[object] = [imported.architecture, ends, fixed, model.is_halved, model.sum]
    facts += [imported.last_token] if imported.last_token else []
    if imported.graph.sizes.limits:
        facts += [model.highs, imported.graph.max_length]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:KEY_LENGTH]


def study_of(records: Records, model: Model, target: Target) -> Study:
    return records.study(f"model {model.name} {model_key(model)}", target.device, target.threads)


def compile_best(model: Model, target: Target, like: Model | None = None) -> Compiled:
    """Compile as the records say. `like` is the model that this one was made from, if any."""
    if model.entries[0] is not model:
        return joined([compile_best(entry, target) for entry in model.entries], target)
    stored = on_record(model, target, like)
    compiled = compile_cached(model, target, stored.schedules.__getitem__, stored.options)
    notes = (f"{stored.loss}: tuning the model again would help",) if stored.loss else ()
    return dataclasses.replace(compiled, notes=notes)


def shared_packings(entry: Model, target: Target) -> dict[Workload, Packing]:
    """How an entry point must pack its larger weights, so that they are the largest one's."""
    if not entry.whole or (largest := entry.whole.entries[0]).highs == entry.highs:
        return {}
    schedules = on_record(largest, target).schedules
    packings = {name: schedules[workload][0].packing for name, workload in _weights(largest)}
    return {workload: packings[name] for name, workload in _weights(entry) if name in packings}


def _weights(model: Model) -> Iterator[tuple[str, Workload]]:
    """Yield the weights that a schedule packs. Those in blocks have one packing anyway."""
    tuned = (x for x in model.layers if isinstance(x, TunedLayer))
    for layer in (x for x in tuned if isinstance(x.workload, Conv2d | Matmul)):
        for x in layer.operands.values():
            if x.data is not None and x.data.nbytes >= MIN_SHARED_BYTES:
                yield x.name, layer.workload


def on_record(model: Model, target: Target, like: Model | None = None) -> StoredPlan:
    check_weights_fit(model, target)
    packings = shared_packings(like or model, target)
    workloads: dict[str, Workload] = {str(workload): workload for workload in model.workloads}
    schedules, replaced, lost = {}, {}, 0
    with Records() as records:
        known, choice = _earlier_tuning(records, like or model, target)
        chosen = choice.schedules if choice else {}
        gone = [text for text in chosen if text not in workloads]
        for text, workload in workloads.items():
            check_fit(workload, target, way_to_shrink(model))
            candidates = Candidates(workload, target, packings.get(workload))
            best = history.best_candidate(records, candidates, chosen.get(text))
            schedules[workload] = (
                best.candidate,
                best.is_tuned and not _is_default(candidates, best.candidate),
            )
            is_new = bool(known) and text not in known
            lost += best.is_fallback or (is_new and (bool(choice) or not best.is_tuned))
            if is_new and gone:
                nearest = min(gone, key=lambda other: abs(_work(other)[0] - workload.flops))
                replaced[workload] = chosen[nearest]
    keys, wanted = {"", *map(layer_key, model.layers)}, choice.options if choice else frozenset()
    options = frozenset((option, key) for option, key in wanted if key in keys)
    parts = [f"{lost} of its {counted(len(workloads), 'workload')}"] if lost else []
    if options != wanted:
        parts.append(counted(len(wanted - options), "graph option"))
    loss = f"the model's earlier tuning no longer covers {' and '.join(parts)}" if parts else ""
    return StoredPlan(schedules, options, replaced, loss)


def _is_default(candidates: Candidates, candidate: Candidate) -> bool:
    default = candidates[candidates.default]
    return (default.template, default.config) == (candidate.template, candidate.config)


def _earlier_tuning(
    records: Records, model: Model, target: Target
) -> tuple[set[str], ModelChoice | None]:
    """The workloads that a model had when it was tuned, and its choice. 0.1.0 stored no choice.

    With none under the model's key, a study is recognised by the workloads of its last run.
    """
    studies, ours = history.model_studies(records, target), Counter(map(str, model.workloads))
    own_key, alike = model_key(model), []
    for study, choice in studies:
        if choice and study.workload.endswith(f" {own_key}"):
            return set(choice.schedules), choice
    for study, choice in studies:
        name, _, key = study.workload.removeprefix("model ").rpartition(" ")
        layers = run.layers if (run := records.model_run(study)) else ()
        theirs = Counter(text for text, _, schedule in layers if schedule != "generic")
        is_old = len(key) < KEY_LENGTH
        if choice and (name, theirs) == (model.name, ours):
            if is_old and records.writable:
                records.rename(study, f"model {name} {own_key}")
            return set(choice.schedules), choice
        is_tuned = choice or any(schedule == "tuned" for *_, schedule in layers)
        if is_old and is_tuned and (likeness := _likeness(ours, theirs)) >= LEAST_LIKENESS:
            rank = bool(choice), likeness, (ours & theirs).total(), name == model.name
            alike.append((rank, set(theirs), choice))
    return max(alike, key=lambda found: found[0])[1:] if alike else (set(), None)


def _likeness(ours: Counter[str], theirs: Counter[str]) -> float:
    """The share of two models' workloads that do the same work."""
    a, b = (Counter(map(_work, texts.elements())) for texts in (ours, theirs))
    return (a & b).total() / max(a.total(), b.total(), 1)


@functools.cache
def _work(text: str) -> tuple[int, str]:
    """A workload's operations and precision, which fusing it or moving its axes leaves alone."""
    try:
        workload = parse_operator(text)
    except Error:
        return 0, text
    return workload.flops, workload.tensors[0].dtype + getattr(workload, "sum", "")
