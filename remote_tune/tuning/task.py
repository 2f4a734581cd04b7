"""The tuning of one workload: its search, its test data and its records, kept in step."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from remote_tune.errors import UnreachableError
from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome, Result, Timing, Trial
from remote_tune.protocol import wire
from remote_tune.protocol.blobs import digest_of
from remote_tune.records import history
from remote_tune.records.entries import Record
from remote_tune.records.speedup import Speedup
from remote_tune.records.store import Records
from remote_tune.schedules.candidates import Candidate, Candidates
from remote_tune.schedules.registry import BUILT_IN
from remote_tune.search.space import Config
from remote_tune.search.strategy import Search
from remote_tune.tuning import pruning, watchdog
from remote_tune.tuning.client import TrackerClient
from remote_tune.tuning.comparison import Comparison
from remote_tune.tuning.data import TestData, run_limit_s
from remote_tune.tuning.default_reference import DefaultAsReference

FINALISTS = 4
MOST_SAMPLES = 7  # in the search; the best few are timed again anyway
LOSER_FACTOR = 1.3  # times the best; a slower candidate is not timed again
DOUBTED = 8  # of the fastest trials, those that were disturbed are timed again
CLEAR_GAIN, SOME_GAIN = 0.95, 0.99
REGROUPINGS = 3  # other work-group sizes to try for a kernel that is clearly the best so far
WARM_START_AT = (1, 6, 12, 20, 32)  # trials; in a list, the neighbours learn more meanwhile


def program_digest(program: Program) -> str:
    return digest_of(wire.dumps(program))


@dataclass(frozen=True)
class Place:
    """One use of a workload inside a model."""

    time_ms: float  # with its default
    floor_ms: float  # at the device's peak; 0 if that is not known
    cold_bytes: int  # what the rest of the model pushes through the caches between two uses


@dataclass(frozen=True)
class Conclusion:
    """Fresh timings, taken in turns."""

    row: int
    samples_ms: tuple[float, ...]
    default_samples_ms: tuple[float, ...]
    speedup: Speedup | None  # over the default, if that works


class Task:
    def __init__(
        self,
        candidates: Candidates,
        weight: int,
        client: TrackerClient,
        records: Records,
        seed: int,
        timeout_s: float | None,
        clock: Callable[[], float],
        by_default: DefaultAsReference,
    ) -> None:
        self.candidates, self.weight, self.by_default = candidates, weight, by_default
        self._client, self._records, self._clock = client, records, clock
        workload, target = candidates.workload, candidates.target
        self._timeout_s = timeout_s or run_limit_s(workload.flops)
        self._study = records.study(str(workload), target.device, target.threads)
        records.set_bounds(self._study, *candidates.bounds)
        self.place: Place | None = None
        self.done: dict[int, Record] = {}
        self.proven: dict[int, Speedup] = {}  # by a second timing, in turns with the default
        self.conclusion: Conclusion | None = None
        self.in_flight = self.new_trials = self.failures = self.trials_since_gain = 0
        self.curve: list[tuple[float, float]] = []
        self._by_program: dict[str, Record | None] = {}
        self._rechecked: set[int] = set()
        self._asked, self.runs_whole = 0, False
        is_ours, knobs = candidates.spaces[0][0] in BUILT_IN, len(candidates.knob_names)
        self._search = Search(candidates.features(), knobs, seed, candidates.prior, is_ours)
        self._search.suggest([candidates.default])
        outdated = set()
        for record in records.trials(self._study):
            row = candidates.find(record.template, record.revision, record.config)
            if row is not None:
                self._learn(row, record)
            elif is_ours:
                outdated.add(record.key)
        ranked = records.ranked(self._study) if outdated else ()
        if best := next((record for record in ranked if record.key in outdated), None):
            self.start_near(best.template, best.config)
        self._begin_curve()

    def put_in(self, place: Place) -> None:
        self.place = place
        self._begin_curve()

    def start_near(self, template: str, config: Config) -> None:
        """Try first the candidate most like a schedule that no longer applies."""
        if (row := self.candidates.nearest(template, config)) is not None:
            self._search.suggest([row])

    @property
    def count(self) -> int:
        return len(self.done) + self.in_flight

    @property
    def exhausted(self) -> bool:
        return self._search.exhausted

    @property
    def best_ms(self) -> float | None:
        return self.curve[-1][1] if self.curve else None

    @property
    def only_failed(self) -> bool:
        return 0 < self.failures == len(self.done)

    def latency_ms(self, row: int) -> float:
        """A row's time, infinite unless it is right. Of a disturbed one, the fastest run counts."""
        if not (record := self.done.get(row)) or not (samples := record.measurement.samples_ms):
            return math.inf
        return min(samples) if record.disturbed else statistics.median(samples)

    def as_launched(self, row: int) -> Candidate:
        return self.candidates[row].held_to(self.done[row].group_limit if row in self.done else 0)

    def ask(self) -> int:
        if self._asked in WARM_START_AT:
            rows, experience = history.warm_start(self._records, self.candidates, self._study)
            if experience:
                self._search.learn_from(experience)
            self._search.suggest(rows)
        row = self._search.ask()
        assert row is not None
        self._asked += 1
        self.in_flight += 1
        return row

    def trial(self, row: int, program: Program) -> Trial | None:
        """A row's trial, or None if its Program was tried under another configuration."""
        digest = program_digest(program)
        if digest in self._by_program and row != self.candidates.default:
            self.in_flight -= 1
            if twin := self._by_program[digest]:
                self._search.tell(row, twin.measurement.latency_ms)
            return None
        self._by_program[digest] = None
        # The default's own time is what every gain is measured from.
        cutoff_ms = 0.0 if row == self.candidates.default else LOSER_FACTOR * (self.best_ms or 0.0)
        trial = self.trial_in_turns(
            [row], [program], Timing(max_samples=MOST_SAMPLES, cutoff_ms=cutoff_ms)
        )
        return dataclasses.replace(trial, fetch=self._test_data.compared)

    def trial_in_turns(
        self, rows: Sequence[int], programs: Sequence[Program], timing: Timing
    ) -> Trial:
        self.runs_whole |= any(map(watchdog.runs_whole, programs))
        timing = dataclasses.replace(
            timing, run_limit_s=self._timeout_s, cold_bytes=self._cold_bytes
        )
        return self._test_data.trial(programs, timing, self._error_growth(rows))

    def judged(self, program: Program, result: Result) -> Result | None:
        """The result after the user's own checks. None if the tracker has lost the outputs."""
        try:
            return self._test_data.judged(result, self._test_data.outputs(program, result))
        except UnreachableError:
            return None

    def tell(
        self, row: int, program: Program | None, result: Result, disturbed: bool = False
    ) -> None:
        candidate, (measurement,) = self.candidates[row], result.measurements
        limit = pruning.group_limit(program, measurement, self.candidates.limits.legal_group)
        group = self.candidates.extent(row, "group")
        if measurement.outcome is Outcome.OK and 0 < limit < group:
            group = math.prod(candidate.held_to(limit).group.values())
        record = Record(
            candidate.template.name,
            candidate.template.revision,
            candidate.config,
            measurement,
            limit,
            program_digest(program) if program else "",
            result.board,
            result.sensors,
            group,
            self.candidates.extent(row, "outputs"),
            disturbed=disturbed and bool(measurement.samples_ms),
            cold=bool(self._cold_bytes),
        )
        self._records.add(self._study, record)
        self.in_flight -= 1
        self.new_trials += 1
        best_ms = self.best_ms or math.inf
        if (measurement.latency_ms or math.inf) < CLEAR_GAIN * best_ms:
            self._search.suggest(self.candidates.regrouped(row, REGROUPINGS))
        self._learn(row, record)

    def unproven(self) -> int | None:
        """The best so far, if it looks clearly better than all that was timed twice."""
        ranked, default = self._ranked(), self.candidates.default
        if self.place or not ranked or self.latency_ms(default) == math.inf:
            return None
        sure_ms = min(map(self.latency_ms, (default, *self.proven)))
        is_new = self.latency_ms(ranked[0]) < CLEAR_GAIN * sure_ms
        return ranked[0] if is_new and ranked[0] not in self._rechecked else None

    def doubtful(self) -> int | None:
        """A row whose timing was disturbed, and that might be the best."""
        rows = (row for row in self._ranked()[:DOUBTED] if row not in self._rechecked)
        return next((row for row in rows if self.done[row].disturbed), None)

    def recheck(self, row: int) -> Comparison[int]:
        self._rechecked.add(row)
        return self._comparison(self._after_default([row]))

    def retime(self, comparison: Comparison[int]) -> None:
        """Store a comparison's timings. A disturbed timing never replaces a clean one."""
        disturbed = comparison.disturbed
        for row in comparison.candidates:
            old, samples_ms = self.done[row], comparison.samples_ms(row)
            if not old.measurement.samples_ms or disturbed > old.disturbed:
                continue
            throttled = old.sensors.throttled and disturbed
            self.done[row] = dataclasses.replace(
                old,
                measurement=dataclasses.replace(old.measurement, samples_ms=samples_ms),
                sensors=dataclasses.replace(old.sensors, throttled=throttled),
                disturbed=disturbed,
                cold=bool(self._cold_bytes),
            )
            self._records.retime(self._study, self.done[row])
            self._search.tell(row, self.latency_ms(row))
        self._mend_curve()

    def disqualify(self, row: int, failure: Measurement) -> None:
        self._records.disqualify(self._study, self.done[row], failure)
        self.done[row] = dataclasses.replace(self.done[row], measurement=failure)
        self.failures += 1
        self.proven.pop(row, None)
        self._mend_curve()

    def shortlist(self) -> list[int]:
        """Rows, best first, with an early place for the best of another algorithm (Winograd).

        Timings with warm and with cold weights cannot be ranked together, so each has its best.
        """
        ranked = self._ranked()
        name = self.done[ranked[0]].template if ranked else ""
        near = (r for r in ranked if self.latency_ms(r) < LOSER_FACTOR * (self.best_ms or 0.0))
        rival = [row for row in near if self.done[row].template != name][:1]
        rows = {record.key: row for row, record in self.done.items()}
        won = self._records.winner(self._study)
        last = [rows[won.record.key]] if won and won.record.key in rows else []
        order = [*ranked[:1], *last, *rival, *self._ranked(alike=False)[:1], *ranked[1:]]
        return [row for row in dict.fromkeys(order) if self.latency_ms(row) < math.inf]

    def finalists(self) -> list[int]:
        """The best few, after the default if that works."""
        return self._after_default(self.shortlist()[:FINALISTS])

    def final(self) -> Comparison[int] | None:
        return self._comparison(rows) if (rows := self.finalists()) else None

    def conclude(self, conclusion: Conclusion) -> None:
        self.conclusion, row = conclusion, conclusion.row
        if row in self.done:
            samples = conclusion.samples_ms, conclusion.default_samples_ms
            words = self.as_launched(row).describe()
            self._records.set_winner(
                self._study, self.done[row], *samples, words, conclusion.speedup
            )

    def store_source(self, source: str) -> None:
        self._records.set_source(self._study, source)

    def standing(self) -> tuple[int | None, float | None, float | None]:
        """The best row, its time and the default's."""
        if final := self.conclusion:
            before = final.default_samples_ms
            default_ms = statistics.median(before) if before else None
            return final.row, statistics.median(final.samples_ms), default_ms
        best = next(iter(self._ranked() or self._ranked(alike=False)), None)
        default_ms = self.latency_ms(self.candidates.default)
        best_ms = None if best is None else self.latency_ms(best)
        return best, best_ms, default_ms if default_ms < math.inf else None

    @property
    def _cold_bytes(self) -> int:
        return self.place.cold_bytes if self.place else 0

    def _ranked(self, alike: bool = True) -> list[int]:
        """The right rows that were timed as this job times them; or the other right rows."""
        cold = bool(self._cold_bytes) == alike
        rows = (row for row, r in self.done.items() if r.measurement.samples_ms and r.cold == cold)
        return sorted(rows, key=self.latency_ms)

    def _after_default(self, rows: Sequence[int]) -> list[int]:
        default = self.candidates.default
        return [*dict.fromkeys([default, *rows] if self.latency_ms(default) < math.inf else rows)]

    def _comparison(self, rows: Sequence[int]) -> Comparison[int]:
        return Comparison({row: self.latency_ms(row) for row in rows})

    def _begin_curve(self) -> None:
        self.curve = []
        self._mend_curve()

    def _mend_curve(self) -> None:
        """Drop from the curve each time that a second timing did not bear out."""
        best_ms = min(map(self.latency_ms, self._ranked()), default=math.inf)
        self.curve = [point for point in self.curve if point[1] >= best_ms]
        if best_ms < (self.best_ms or math.inf):
            self.curve.append((self._clock(), best_ms))

    @cached_property
    def _test_data(self) -> TestData:
        workload = self.candidates.workload
        inputs = workload.sample_inputs()
        expected = workload.reference(inputs) | self.by_default.expected
        return TestData(self._client, self.candidates.target, inputs, expected)

    def _error_growth(self, rows: Sequence[int]) -> float:
        return max(
            c.template.error_growth(c.config) for c in map(self.candidates.__getitem__, rows)
        )

    def _learn(self, row: int, record: Record) -> None:
        self.done[row] = self._by_program[record.program] = record
        latency_ms, best_ms = self.latency_ms(row), self.best_ms or math.inf
        self._search.tell(row, latency_ms)
        self.failures += latency_ms == math.inf
        self.trials_since_gain = (
            0 if latency_ms < SOME_GAIN * best_ms else self.trials_since_gain + 1
        )
        if latency_ms < best_ms:
            self.curve.append((self._clock(), latency_ms))
        for rows in pruning.ruled_out(self.candidates, self.done, row):
            self._search.forbid(rows)
