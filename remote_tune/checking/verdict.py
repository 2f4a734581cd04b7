"""Whether a whole model's outputs are right."""

import contextlib
import itertools
import math
import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from remote_tune.cards import counted
from remote_tune.checking.allowances import error
from remote_tune.checking.cases import Case, Execute, Mismatch, Undefined, gather_cases
from remote_tune.checking.ends import EndCheck, loose_fault
from remote_tune.checking.operators import HALF, OperatorCheck
from remote_tune.checking.process import CannotRun, RemoteFile
from remote_tune.checking.reference import Arrays, Reference
from remote_tune.devices.device import Device
from remote_tune.expressions.formulas import Shape
from remote_tune.graph.model import Model

# How much further than other right programs one may drift, by rounding the other way early on.
DRIFT_FACTOR = 3
# Extra ranges on which nothing is known to differ are compared operator by operator only until
# this much has been fetched in all.
MOST_FETCHED_BYTES = 64 << 20
FEWEST_LAST_LAYERS = 4
FEWEST_VARYING_CASES = 4  # of a model with sizes or state, however large


@dataclass(frozen=True)
class Verdict:
    against: str | None  # onnxruntime or litert; None if any value is unchecked
    text: str
    error: float = math.nan  # the largest, as a share of the largest right value
    notes: tuple[str, ...] = ()

    @classmethod
    def unchecked(cls, reason: str) -> "Verdict":
        return cls(None, f"the values are unchecked: {reason}")


def check_model(
    model: Model, first: Case, given: Arrays, device: Device, execute: Execute, limit_s: float
) -> Verdict:
    """Check a model, or raise CheckError. The user sees the run `first`, and gave `given`."""
    with contextlib.closing(RemoteFile(model.path, limit_s, model.imported.subgraph)) as file:
        it = model.imported
        reference = Reference(file, list(first.ours), it.draws, it.is_part, it.last_token)
        check = _Check(model, reference, device, execute)
        cases, refusal = gather_cases(model, first, given, reference, execute, check.most(first))
        return check.verdict(cases, refusal)


class _Check:
    def __init__(self, model: Model, reference: Reference, device: Device, execute: Execute):
        self._model, self._reference, self._title = model, reference, reference.runtime.title
        self._device, self._execute = device, execute
        self._ends = EndCheck(model, reference, execute)
        self._fetched_bytes = 0  # by the comparisons operator by operator
        self._looked_at: set[Shape] = set()  # the entry points that have had one
        self._is_unchecked = False

    @cached_property
    def _operators(self) -> OperatorCheck:
        return OperatorCheck(self._model, self._reference, self._device, self._execute)

    def most(self, first: Case) -> int:
        """A quantised model's outputs alone say nothing, so it needs no case that has no room."""
        model = self._model
        with contextlib.suppress(CannotRun):
            if model.quantized:
                fewest = FEWEST_VARYING_CASES if model.dimensions or model.initial_state else 1
                return max(MOST_FETCHED_BYTES // (self._nbytes(first) or 1), fewest)
        return sys.maxsize

    def verdict(self, cases: list[Case], refusal: str) -> Verdict:
        passed: list[Case] = []
        undefined: list[tuple[Case, Undefined]] = []
        notes: list[str] = []
        for case in cases:
            try:
                if passed and not case.theirs and not self._has_room(case):
                    break
                remarks = self._check(case)
            except Undefined as fault:
                undefined.append((case, fault))
            except Mismatch as fault:
                which = "made-up" if case.is_made_up else "the same"
                where = f" (on {which} inputs, with {case.extra})" if case.extra else ""
                raise Mismatch(f"{fault}{where}") from None
            except CannotRun as reason:
                if case.theirs and (differing := loose_fault(case.ours, case.theirs)):
                    raise Mismatch(f"wrong_result: by {self._title}, {differing}") from None
                return Verdict.unchecked(refusal or f"its operators cannot be listed ({reason})")
            else:
                notes += [] if passed else remarks
                passed.append(case)
        if not passed:
            raise undefined[0][1]
        if undefined and self._ends.is_half:
            ranges = " or ".join(str(case.extra or "the first inputs") for case, _ in undefined)
            notes.append(f"float16 overflows or is too coarse on {ranges}: check on real inputs")
        return self._summary(passed, refusal, notes)

    def _nbytes(self, case: Case) -> int:
        return self._operators.nbytes(case, self._operators.exposable)

    def _has_room(self, case: Case) -> bool:
        return self._fetched_bytes + self._nbytes(case) <= MOST_FETCHED_BYTES

    def _check(self, case: Case) -> list[str]:
        """Check one case. Returns notes, or raises Mismatch."""
        is_quantized, ends = self._model.quantized, self._ends
        agrees = bool(case.theirs) and not is_quantized and not ends.first_fault(case)
        if agrees:
            # In float16, a wrong layer may move the outputs less than right ones do.
            hides_layers = ends.is_half or (bool(self._model.workloads) and ends.says_little(case))
            entry = self._model.entry_for(case.inputs)
            if not hides_layers or (entry.highs in self._looked_at and not self._has_room(case)):
                return []
            self._looked_at.add(entry.highs)
            if entry is not self._model.entries[-1] and not self._has_room(case):
                return self._check_last_layers(case, entry)
        notes = self._check_operators(case)
        if case.theirs and not agrees and not is_quantized:
            return ends.explain(case, self._operators)
        if self._operators.skipped and not agrees:
            self._is_unchecked |= not case.theirs or bool(loose_fault(case.ours, case.theirs))
        return notes

    def _check_last_layers(self, case: Case, entry: Model) -> list[str]:
        """A large entry point has the smallest's operators. Its faults reach its last layers."""
        operators, ends = self._operators, _ends_of_layers(entry)
        names = [x for step in entry.imported.steps for x in step.outputs if x in ends]
        names = [name for name in reversed(names) if name in operators.exposable]
        totals = itertools.accumulate(operators.nbytes(case, [name]) for name in names)
        count = max(sum(total <= MOST_FETCHED_BYTES for total in totals), FEWEST_LAST_LAYERS)
        operators.check(case, names[:count])
        return []

    def _check_operators(self, case: Case) -> list[str]:
        """Exposing a tensor undoes its fusion, so the case's outputs must be tied to those."""
        self._fetched_bytes += self._nbytes(case) or 1
        self._looked_at.add(self._model.entry_for(case.inputs).highs)
        operators = self._operators
        unfused, saw_all = operators.check(case, operators.exposable)
        if saw_all and not loose_fault(case.ours, unfused):
            return []
        layered, _ = operators.check(case, _ends_of_layers(self._model.entry_for(case.inputs)))
        if not (fault := loose_fault(case.ours, layered)):
            return []
        drift = max(_distance(layered, other) for other in (unfused, case.theirs or unfused))
        # An exposed tensor is stored in float32. So it skips a rounding to float16, which is all
        # the error if the file's weights are float16 already, and may hold what float16 cannot.
        gap, is_halved = _distance(case.ours, layered), self._model.is_halved
        storing = HALF * math.sqrt(len(self._model.layers)) if is_halved else 0
        if gap > max(DRIFT_FACTOR * drift, storing):
            how = "fused and stored in float16" if is_halved else "fused"
            overflows = not all(np.isfinite(x).all() for x in case.ours.values())
            raise (Undefined if self._ends.is_half and case.extra and overflows else Mismatch)(
                f"wrong_result: each operator is right alone, but once all are {how} {fault}"
            )
        drift = max(drift, gap) if is_halved else drift
        return [f"rounding alone moves this model's outputs by {drift:.2g} of their largest"]

    def _summary(self, passed: list[Case], refusal: str, notes: list[str]) -> Verdict:
        title, key, first = self._title, self._reference.runtime.key, passed[0]
        gap = _distance(first.ours, first.theirs) if first.theirs else self._operators.error
        more = f", and on {counted(len(passed) - 1, 'more set')} of inputs" if passed[1:] else ""
        if not self._fetched_bytes:
            text = f"{title} agrees to {gap:.2g} of the largest output{more}"
            return Verdict(key, text, gap, tuple(notes))
        operators = self._operators
        agreed = counted(len(operators.agreed), "operator")
        if operators.skipped:
            operator, why = next(iter(operators.skipped.items()))
            alone = f"{title} cannot run {operator} alone ({why})"
            if self._is_unchecked and not operators.agreed:
                return Verdict.unchecked(refusal or alone)
            if self._is_unchecked:
                kinds = ", ".join(sorted({repr(x.kind) for x in operators.skipped}))
                text = f"{title} cannot run {kinds} ({why}); it agrees on {agreed} besides"
                return Verdict.unchecked(text)
            notes.append(alone)
        for operator, fault in list(operators.overruled.items())[:1]:
            arbiter = self._reference.runtime.arbiter
            notes.append(f"{operator} agrees with {arbiter}. By its usual kernels, {fault}")
        if refusal:
            notes.append(refusal)
        whole = f"; end to end, to {gap:.2g} of the largest output" if first.theirs else ""
        return Verdict(key, f"{title} agrees on each of {agreed}{whole}{more}", gap, tuple(notes))


def _ends_of_layers(model: Model) -> set[str]:
    """The tensors that are in memory anyway. An operator may begin in one layer, and end later."""
    steps = model.imported.steps
    places = {step.origin: place for place, step in enumerate(steps)}
    last_layers = {x: layer for layer in model.layers for x in layer.origins if x in places}
    fused = (
        [places[x] for x in layer.origins if last_layers.get(x) is layer] for layer in model.layers
    )
    return {name for group in fused if group for name in steps[max(group)].outputs}


def _distance(ours: Arrays, theirs: Arrays) -> float:
    return max(error(values, theirs[name]) for name, values in ours.items())
