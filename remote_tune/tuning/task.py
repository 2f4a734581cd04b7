"""The tuning of one workload: its search, its case and its records, kept in step."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property

from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome, Result, Timing, Trial
from remote_tune.protocol import wire
from remote_tune.protocol.blobs import digest_of
from remote_tune.records import history
from remote_tune.records.entries import Record
from remote_tune.records.store import Records
from remote_tune.schedules.candidates import Candidate, Candidates
from remote_tune.search.strategy import Search
from remote_tune.tuning import watchdog
from remote_tune.tuning.client import TrackerClient
from remote_tune.tuning.data import CAREFUL, TestData, run_limit_s
from remote_tune.tuning.default_reference import DefaultAsReference
from remote_tune.tuning.results import Failure, TuneResult

FINALISTS = 4
LOSER_FACTOR = 3.0
CLEAR_GAIN = 0.95
REGROUPINGS = 3  # other work-group sizes to try for a kernel that is clearly the best so far
MAX_HANGS = 2  # of one kernel, before its other work-group sizes are given up
WARM_START_AT = (1, 12)  # trials; in a list, the neighbours have learnt more by the second


def program_digest(program: Program) -> str:
    return digest_of(wire.dumps(program))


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
        self.candidates, self.weight, self._by_default = candidates, weight, by_default
        self._client, self._records, self._clock = client, records, clock
        workload, target = candidates.workload, candidates.target
        self._timeout_s = timeout_s or run_limit_s(workload.flops)
        self._study = records.study(str(workload), target.device, target.threads)
        records.set_bounds(self._study, *candidates.bounds)
        self._search = Search(
            candidates.features(), len(candidates.knob_names), seed, candidates.prior
        )
        self._search.suggest([candidates.default])
        self.done: dict[int, Record] = {}
        self.in_flight = 0
        self.new_trials = 0
        self.failures = 0
        self.curve: list[tuple[float, float]] = []
        self._by_program: dict[str, Record | None] = {}
        self._asked = 0
        self._runs_whole = False
        self._final: dict[int, Measurement] = {}
        for record in records.trials(self._study):
            row = candidates.find(record.template, record.revision, record.config)
            if row is not None:
                self._learn(row, record)
        self.curve = self.curve[-1:]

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
        return bool(self.done) and self.best_ms is None

    @property
    def winner(self) -> int | None:
        """Of the final measurement."""
        return _fastest(self._final)

    @property
    def expected_gain(self) -> float:
        """A guess at the time that one more trial would save. Gains shrink as trials add up."""
        if not self.count:
            return math.inf
        return self.weight * (self.best_ms or 0.0) / (self.count + 4) ** 2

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
        """None if the same Program has been tried under another configuration."""
        digest = program_digest(program)
        if digest in self._by_program and row != self.candidates.default:
            self.in_flight -= 1
            if twin := self._by_program[digest]:
                self._search.tell(row, twin.measurement.latency_ms)
            return None
        self._by_program[digest] = None
        self._runs_whole |= watchdog.runs_whole(program)
        timing = Timing(cutoff_ms=LOSER_FACTOR * (self.best_ms or 0.0), run_limit_s=self._timeout_s)
        return self._test_data.trial([program], timing, self._error_growth([row]))

    def tell(self, row: int, program: Program | None, result: Result) -> None:
        candidate, (measurement,) = self.candidates[row], result.measurements
        limit = _group_limit(program, measurement, self.candidates.limits.legal_group)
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
        )
        self._records.add(self._study, record)
        self.in_flight -= 1
        self.new_trials += 1
        best_ms = self.best_ms or math.inf
        if (measurement.latency_ms or math.inf) < CLEAR_GAIN * best_ms:
            self._search.suggest(self.candidates.regrouped(row, REGROUPINGS))
        self._learn(row, record)

    def finalists(self) -> list[int]:
        """The best few, with the default if it works."""
        rows = {record.key: row for row, record in self.done.items()}
        ranked = (rows[r.key] for r in self._records.ranked(self._study) if r.key in rows)
        best = [row for row in dict.fromkeys(ranked) if self.done[row].measurement.samples_ms]
        default = self.candidates.default
        return list(dict.fromkeys([*best[:FINALISTS], *[default] * (default in best)]))

    def final_trial(self, rows: Sequence[int], programs: Sequence[Program]) -> Trial:
        self._runs_whole |= any(map(watchdog.runs_whole, programs))
        slow = (self.best_ms or 0.0) > 100
        timing = dataclasses.replace(
            CAREFUL, min_samples=3 if slow else CAREFUL.min_samples, run_limit_s=self._timeout_s
        )
        return self._test_data.trial(programs, timing, self._error_growth(rows))

    def tell_final(self, measured: dict[int, Measurement]) -> None:
        for row, measurement in measured.items():
            if measurement.outcome is not Outcome.OK:
                self._records.disqualify(self._study, self.done[row], measurement)
                self.done[row] = dataclasses.replace(self.done[row], measurement=measurement)
        self._final = {row: m for row, m in measured.items() if m.samples_ms}
        if (best := self.winner) is not None:
            default = self._final.get(self.candidates.default)
            samples = self._final[best].samples_ms, default.samples_ms if default else ()
            self._records.set_winner(
                self._study, self.done[best], *samples, self._as_launched(best).describe()
            )

    def store_source(self, source: str) -> None:
        self._records.set_source(self._study, source)

    def result(self, time_s: dict[str, float]) -> TuneResult:
        measured = self._final or {row: record.measurement for row, record in self.done.items()}
        best, default = _fastest(measured), measured.get(self.candidates.default)
        winner = None if best is None else self._as_launched(best)
        failures = [
            Failure(self.candidates[row], record.measurement.outcome, record.measurement.message)
            for row, record in self.done.items()
            if record.measurement.outcome is not Outcome.OK
        ]
        notes = list(self._by_default.notes)
        if best is not None and (limit := self.done[best].group_limit):
            notes.append(f"the driver allows this kernel work-groups of at most {limit}")
        if best is not None and self._runs_whole:
            device = self.candidates.target.device
            slowest_ms = max(r.measurement.latency_ms or 0.0 for r in self.done.values())
            of_best = watchdog.warnings(device, measured[best].latency_ms, "the best")
            notes += of_best or watchdog.warnings(device, slowest_ms, "the slowest trial")
        return TuneResult(
            workload=self.candidates.workload,
            target=self.candidates.target,
            trials=len(self.done),
            new_trials=self.new_trials,
            outcomes=dict(Counter(r.measurement.outcome for r in self.done.values()).most_common()),
            failures=tuple(failures),
            notes=tuple(notes),
            default_ms=default.latency_ms if default else None,
            best_ms=None if best is None else measured[best].latency_ms,
            winner=winner,
            confirmed=bool(self._final),
            throttled=sum(record.sensors.throttled for record in self.done.values()),
            wall_s=self._clock(),
            curve=tuple(self.curve),
            time_s=time_s,
        )

    @cached_property
    def _test_data(self) -> TestData:
        workload = self.candidates.workload
        inputs = workload.sample_inputs()
        expected = workload.reference(inputs) | self._by_default.expected
        return TestData(self._client, self.candidates.target, inputs, expected)

    def _as_launched(self, row: int) -> Candidate:
        return self.candidates[row].held_to(self.done[row].group_limit)

    def _error_growth(self, rows: Sequence[int]) -> float:
        return max(
            c.template.error_growth(c.config) for c in map(self.candidates.__getitem__, rows)
        )

    def _learn(self, row: int, record: Record) -> None:
        self.done[row] = self._by_program[record.program] = record
        latency_ms = record.measurement.latency_ms
        self._search.tell(row, latency_ms)
        self.failures += latency_ms is None
        if latency_ms and latency_ms < (self.best_ms or math.inf):
            self.curve.append((self._clock(), latency_ms))
        if record.group_limit:
            too_large = self.candidates.column("group") > record.group_limit
            self._search.forbid(too_large & self.candidates.as_heavy(row))
        # No work-group size mends a compile error, and each hang costs the whole time limit.
        if (outcome := record.measurement.outcome) in (Outcome.COMPILE_ERROR, Outcome.TIMEOUT):
            same = self.candidates.same_kernel(row)
            seen = Counter(r.measurement.outcome for n, r in self.done.items() if same[n])
            enough = MAX_HANGS if outcome is Outcome.TIMEOUT else 1
            # A watchdog's refusal is quick, and a smaller group may pass.
            refused = record.measurement.not_launched
            if seen[outcome] >= enough and not (seen[Outcome.OK] or refused):
                self._search.forbid(same)


def _fastest(measured: dict[int, Measurement]) -> int | None:
    timed = {row: m.latency_ms for row, m in measured.items() if m.latency_ms}
    return min(timed, key=timed.__getitem__, default=None)


def _group_limit(program: Program | None, measurement: Measurement, legal: int) -> int:
    """The work-group size that the driver turned out to allow, if that narrows the space."""
    if measurement.refused_group:
        return max(1, measurement.refused_group - 1)
    launches = program.launches if program else ()
    pairs = zip(launches, measurement.launches, strict=False)
    # Among several kernels, the searched one shows only by being held below its size.
    held = [
        ran.limit
        for launch, ran in pairs
        if 0 < ran.limit < (legal if len(launches) == 1 else math.prod(launch.local_size))
    ]
    return min(held, default=0)
