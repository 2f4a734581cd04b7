"""The tuning loop: the host searches and builds while the boards measure."""

import contextlib
import functools
import math
import statistics
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from remote_tune.errors import Error
from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome, Result, Timing, Trial
from remote_tune.records.speedup import Speedup, overall
from remote_tune.tuning.bench import POLL_S, Bench
from remote_tune.tuning.builders import Built
from remote_tune.tuning.comparison import Steps
from remote_tune.tuning.results import TuneResult
from remote_tune.tuning.spending import Budget, next_task
from remote_tune.tuning.summary import result_of
from remote_tune.tuning.task import Conclusion, Task

BUILD_ATTEMPTS = 3
FINAL_S = 1.5  # for each workload's final measurement
FINAL_SHARE, RECHECK_SHARE = 0.15, 0.08  # of a job's time
LEAST_RECHECK_S = 0.1
RECENT_TRIALS, RECENT_BUILDS = 16, 1024

Waiting = dict[Future[Result], Steps[None]]  # comparisons, by the trial that each waits for


@dataclass(frozen=True)
class Progress:
    trials: int
    failures: int
    best_ms: float | None  # summed over the workloads: the default's, or one that was timed twice
    fraction: float
    remaining_s: float | None
    finishing: bool = False
    speedup: Speedup | None = None  # of that over the defaults
    disturbed: bool = False  # whether most of the last trials were


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during tuning. Finished trials are on record, and `results` has the best so far."""

    def __init__(self, results: list[TuneResult]) -> None:
        super().__init__()
        self.results = results


@dataclass(frozen=True)
class Attempt:
    task: Task
    row: int
    program: Program | None = None  # once it is built
    number: int = 1
    trial: Trial | None = None


class Job:
    def __init__(
        self,
        tasks: Sequence[Task],
        budget: Budget,
        bench: Bench,
        clock: Callable[[], float],
        progress: Callable[[Progress], None],
    ) -> None:
        self.tasks, self.budget, self.bench, self.clock = tasks, budget, bench, clock
        self._client, self._builders, self._progress = bench.client, bench.builders, progress
        self._pending: dict[Future[Any], Attempt] = {}
        self._rechecks: Waiting = {}
        self._programs: dict[tuple[Task, int], Program] = {}
        self._recent: deque[bool] = deque(maxlen=RECENT_TRIALS)  # whether each was disturbed
        self._time_s: dict[str, float] = defaultdict(float)
        self._builds_s: deque[float] = deque(maxlen=RECENT_BUILDS)
        self._searched_from = self._recheck_s = self._next_look_s = 0.0
        self._has_searched = self.is_out_of_time = False

    def run(self) -> list[TuneResult]:
        seconds, least_s = self.budget.seconds, FINAL_S * len(self.tasks)
        with self.interruptible():
            self.search(lambda: seconds - min(least_s, FINAL_SHARE * seconds))
            if self._client.pool.boards or not self.is_out_of_time:
                end_s = min(seconds, self.clock() + max(least_s, FINAL_SHARE * self.clock()))
                with self.timed("finals"):
                    # With nothing left to build, a board that is this machine is quiet.
                    for task in self.tasks:
                        for row in task.finalists():
                            self._ensure_built(task, row)
                    self.compare(*(self._final(task, end_s) for task in self.tasks))
                    self.store_sources()
        return self.results()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            for future, attempt in self._pending.items():
                is_in = attempt.program and future.done() and not future.exception()
                if is_in and not future.result().outputs:  # outputs are yet to be judged
                    attempt.task.tell(attempt.row, attempt.program, future.result())
            raise Interrupted(self.results()) from None
        finally:
            self._client.withdraw()

    def results(self) -> list[TuneResult]:
        return [
            result_of(task, self.clock(), dict(self._time_s), self.is_out_of_time)
            for task in self.tasks
        ]

    def search(self, deadline: Callable[[], float]) -> None:
        """Search until the budget is spent, or the clock passes a deadline that may move."""
        self._has_searched = False
        self._time_s["starting"] = self._searched_from = self.clock()
        while True:
            is_late = self.is_out_of_time = self.clock() > deadline()
            if is_late:
                self._drop_unbuilt()
            while len(self._pending) < self._depth() and (
                task := next_task(self.tasks, self.budget, is_late)
            ):
                with self.timed("searching"):
                    attempt = Attempt(task, task.ask())
                self._pending[self._builders.submit(task.candidates[attempt.row])] = attempt
            if not (is_late or self._rechecks):
                self._begin_recheck()
            if not (self._pending or self._rechecks) or (is_late and not self._client.pool.boards):
                self._has_searched = True
                return
            for future in self._wait([*self._pending, *self._rechecks]):
                if future in self._rechecks:
                    self._advance(self._rechecks, self._rechecks.pop(future), future.result())
                    continue
                attempt = self._pending.pop(future)
                (self._measured if attempt.program else self._built)(attempt, future)

    @property
    def build_s(self) -> float:
        """The CPU time of a usual build, or 0 if unknown. A builder's first must load LLVM."""
        is_known = len(self._builds_s) > 2 * self._builders.count
        return statistics.median(self._builds_s) if is_known else 0.0

    def _drop_unbuilt(self) -> None:
        for future, attempt in list(self._pending.items()):
            if not attempt.program and attempt.row != attempt.task.candidates.default:
                future.cancel()
                del self._pending[future]
                attempt.task.in_flight -= 1

    def _depth(self) -> int:
        """Enough trials to feed this job's share of the boards; more would stale the search."""
        pool = self._client.pool
        share = min(pool.boards, math.ceil(2 * pool.boards / pool.jobs))
        return max(1, share) + max(self._builders.count, share // 4)

    def _begin_recheck(self) -> None:
        """Time again a disturbed trial once the board is calm, or a new best before it is shown."""
        spare_s = RECHECK_SHARE * (self.clock() - self._searched_from) - self._recheck_s
        if self._pending and (spare_s < LEAST_RECHECK_S or self.clock() < self._next_look_s):
            return
        self._next_look_s = self.clock() + POLL_S
        for task in sorted(self.tasks, key=lambda task: -task.weight * (task.best_ms or 0)):
            row = task.unproven() if self._pending else None
            if row is None and not (self._recent and self._recent[-1]):
                row = task.doubtful()
            if row is not None:
                self._advance(self._rechecks, self._recheck(task, row))
                return

    def _recheck(self, task: Task, row: int) -> Steps[None]:
        """Run one round with the default. A failure is left to the final, which can tell whose."""
        comparison = task.recheck(row)
        rows = comparison.candidates
        result = yield from self._measure(task, rows, comparison.timing)
        self._recheck_s += result.busy_s
        self._time_s["measuring"] += result.busy_s
        if all(measurement.samples_ms for measurement in result.measurements):
            self._recent.append(self.bench.is_disturbed(result))
            comparison.add(dict(zip(rows, result.measurements, strict=True)), self._recent[-1])
            task.retime(comparison)
            if row != comparison.baseline:
                task.proven[row] = comparison.speedup(row)

    def _final(self, task: Task, end_s: float) -> Steps[None]:
        """Compare a workload's best few and its default, on fresh timings."""
        if not (final := task.final()):
            return
        measure = functools.partial(self._measure, task)
        failures = yield from final.run(
            self.bench, measure, lambda: final.is_settled(self.clock() < end_s)
        )
        for row, failure in failures.items():
            task.disqualify(row, failure)
        if failures:
            return (yield from self._final(task, end_s))
        task.retime(final)
        best, default = final.winner, task.candidates.default
        has_default = final.baseline == default
        gain = (final.samples_ms(default), final.speedup(best)) if has_default else ((), None)
        task.conclude(Conclusion(best, final.samples_ms(best), *gain))

    def _measure(self, task: Task, rows: Sequence[int], timing: Timing) -> Steps[Result]:
        programs = [self._ensure_built(task, row) for row in rows]
        return (yield task.trial_in_turns(rows, programs, timing))

    def compare(self, *comparisons: Steps[None]) -> None:
        """Run comparisons to their ends, side by side."""
        waiting: Waiting = {}
        for steps in comparisons:
            self._advance(waiting, steps)
        while waiting:
            for future in self._wait(waiting):
                self._advance(waiting, waiting.pop(future), future.result())

    def _advance(self, waiting: Waiting, steps: Steps[None], result: Result | None = None) -> None:
        with contextlib.suppress(StopIteration):
            waiting[self.bench.submit(steps.send(result) if result else next(steps))] = steps

    def _built(self, attempt: Attempt, future: Future[Built]) -> None:
        task, row = attempt.task, attempt.row
        built = self._outcome_of(future, attempt.number)
        if built is None:
            again = Attempt(task, row, number=attempt.number + 1)
            self._pending[self._builders.submit(task.candidates[row])] = again
        elif built.program is None:
            task.tell(row, None, Result("", (Measurement(Outcome.COMPILE_ERROR, built.message),)))
        elif trial := task.trial(row, built.program):
            self._pending[self.bench.submit(trial)] = Attempt(task, row, built.program, trial=trial)

    def _outcome_of(self, future: Future[Built], attempts: int) -> Built | None:
        """Return a build's outcome, or None to try again: its builder may have been killed."""
        try:
            built = future.result()
        except Error:
            raise
        except Exception as error:
            if attempts < BUILD_ATTEMPTS:
                return None
            if isinstance(error, futures.BrokenExecutor):
                return Built(None, "the compiler on the host crashed")
            raise Error(f"cannot build: {error!r}") from None
        self._time_s["building"] += built.seconds
        self._builds_s.append(min(built.seconds, built.cpu_seconds))
        return built

    def _measured(self, attempt: Attempt, future: Future[Result]) -> None:
        task, row, program = attempt.task, attempt.row, attempt.program
        assert program
        assert attempt.trial
        if not (result := task.judged(program, future.result())):
            self._pending[self.bench.submit(replace(attempt.trial, id=uuid.uuid4().hex))] = attempt
            return
        self._recent.append(self.bench.is_disturbed(result))
        task.tell(row, program, result, self._recent[-1])
        self._time_s["measuring"] += result.busy_s
        # Likely finalists are kept, so that they need not be built again.
        if row == task.candidates.default or task.latency_ms(row) < 1.1 * (task.best_ms or 0):
            self._programs[task, row] = program

    def store_sources(self, deadline_s: float = math.inf) -> None:
        """Store the winners' sources: the report cannot build a user's own kernel again."""
        listings = {}
        for task in self.tasks:
            if not task.conclusion or (row := task.conclusion.row) not in task.done:
                continue
            if self.bench.target.backend.sends_source:
                task.store_source(self._ensure_built(task, row).source)
            elif self.clock() < deadline_s:
                listings[task] = self._builders.call(task.candidates[row].listing)
        for task, future in listings.items():
            if self.clock() < deadline_s or not future.cancel():
                with contextlib.suppress(futures.BrokenExecutor):
                    task.store_source(future.result())

    def _ensure_built(self, task: Task, row: int) -> Program:
        attempts = 0
        while (task, row) not in self._programs:
            attempts += 1
            built = self._outcome_of(self._builders.submit(task.candidates[row]), attempts)
            if built and built.program is None:
                raise Error(f"a schedule on record no longer builds: {built.message}")
            if built and built.program:
                self._programs[task, row] = built.program
        return self._programs[task, row]

    def _wait(self, pending: Collection[Future[Any]]) -> list[Future[Any]]:
        self.bench.check()
        self._report(finishing=self._has_searched)
        done = futures.wait(list(pending), POLL_S, futures.FIRST_COMPLETED).done
        return [future for future in pending if future in done]

    def _report(self, finishing: bool) -> None:
        tasks, budget, now = self.tasks, self.budget, self.clock()
        done, new = sum(len(t.done) for t in tasks), sum(t.new_trials for t in tasks)
        total = min(budget.trials, sum(len(task.candidates) for task in tasks))
        by_trials = (total - done) * (now - self._searched_from) / new if new else math.inf
        remaining_s = max(0.0, min(by_trials, budget.seconds - now))
        parts = [_standing(task) for task in tasks]
        # Only the whole model can say how fast a model is.
        is_known = not tasks[0].place and all(before_ms < math.inf for before_ms, _ in parts)
        self._progress(
            Progress(
                trials=done,
                failures=sum(task.failures for task in tasks),
                best_ms=sum(ms / gain.value for ms, gain in parts) if is_known else None,
                fraction=1.0 if finishing else min(1.0, max(done / total, now / budget.seconds)),
                remaining_s=remaining_s if remaining_s < math.inf else None,
                finishing=finishing,
                speedup=overall(parts) if is_known and any(t.proven for t in tasks) else None,
                disturbed=2 * sum(self._recent) > RECENT_TRIALS,
            )
        )

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._time_s[name] += time.monotonic() - started


def _standing(task: Task) -> tuple[float, Speedup]:
    """The default's time, or the best's where the default fails; and the surest gain on it."""
    before_ms = task.latency_ms(task.candidates.default)
    if before_ms == math.inf and task.candidates.default in task.done:
        before_ms = task.best_ms or math.inf
    return task.weight * before_ms, max([Speedup(), *task.proven.values()], key=lambda x: x.low)
