"""The tuning loop: the host searches and builds while the boards measure."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from remote_tune.errors import Error
from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome, Result
from remote_tune.tuning.builders import Builders, Built
from remote_tune.tuning.client import TrackerClient
from remote_tune.tuning.results import TuneResult
from remote_tune.tuning.task import Task

BUILD_ATTEMPTS = 3
POLL_S = 0.25
FINAL_RESERVE_S = 1.0  # of a time budget, for each workload's final measurement
MAX_RESERVE = 0.15


@dataclass(frozen=True)
class Budget:
    trials: float = math.inf  # in all, counting those already on record
    seconds: float = math.inf


@dataclass(frozen=True)
class Progress:
    trials: int
    failures: int
    best_ms: float | None  # summed over the workloads
    fraction: float
    remaining_s: float | None
    finishing: bool = False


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


class Job:
    def __init__(
        self,
        tasks: Sequence[Task],
        budget: Budget,
        client: TrackerClient,
        builders: Builders,
        clock: Callable[[], float],
        check: Callable[[], None],
        progress: Callable[[Progress], None],
    ) -> None:
        self._tasks, self._budget, self._client, self._builders = tasks, budget, client, builders
        self._clock, self._check, self._progress = clock, check, progress
        self._pending: dict[Future[Any], Attempt] = {}
        self._programs: dict[tuple[Task, int], Program] = {}
        self._time_s: dict[str, float] = defaultdict(float)
        self._started = clock()
        reserve_s = min(FINAL_RESERVE_S * len(tasks), MAX_RESERVE * budget.seconds)
        self._deadline = budget.seconds - reserve_s

    def run(self) -> list[TuneResult]:
        self._time_s["starting"] += self._started
        try:
            self._search()
            if self._client.pool.boards or self._clock() < self._deadline:
                with self._timed("finals"):
                    self._finish()
        except KeyboardInterrupt:
            for future, attempt in self._pending.items():
                if attempt.program and future.done() and not future.exception():
                    attempt.task.tell(attempt.row, attempt.program, future.result())
            raise Interrupted(self._results()) from None
        finally:
            self._client.withdraw()
        return self._results()

    def _results(self) -> list[TuneResult]:
        return [task.result(dict(self._time_s)) for task in self._tasks]

    def _search(self) -> None:
        while True:
            while len(self._pending) < self._depth() and (task := self._next_task()):
                with self._timed("searching"):
                    attempt = Attempt(task, task.ask())
                self._pending[self._builders.submit(task.candidates[attempt.row])] = attempt
            if not self._pending or (
                self._clock() > self._deadline and not self._client.pool.boards
            ):
                return
            for future in self._wait(self._pending):
                attempt = self._pending.pop(future)
                (self._measured if attempt.program else self._built)(attempt, future)

    def _depth(self) -> int:
        """Enough to keep this job's share of the boards fed; more would only stale the search."""
        pool = self._client.pool
        share = min(pool.boards, math.ceil(2 * pool.boards / pool.jobs))
        return max(1, share) + max(self._builders.count, share // 4)

    def _next_task(self) -> Task | None:
        spent = sum(task.count for task in self._tasks)
        if spent >= self._budget.trials:
            return None
        # Even with no time left, each workload's default is measured.
        late = self._clock() > self._deadline
        open_ = [task for task in self._tasks if not task.exhausted and not (late and task.count)]
        # With no right result there is no gain to expect, yet nothing needs trials more. An equal
        # share keeps one that can never work from taking them all.
        owed = [t for t in open_ if t.only_failed and t.count * len(self._tasks) <= spent]
        return max(owed or open_, key=lambda task: (task.expected_gain, -task.count), default=None)

    def _built(self, attempt: Attempt, future: Future[Built]) -> None:
        task, row = attempt.task, attempt.row
        built = self._outcome_of(future, attempt.number)
        if built is None:
            again = Attempt(task, row, number=attempt.number + 1)
            self._pending[self._builders.submit(task.candidates[row])] = again
        elif built.program is None:
            task.tell(row, None, Result("", (Measurement(Outcome.COMPILE_ERROR, built.message),)))
        elif trial := task.trial(row, built.program):
            self._pending[self._client.submit(trial)] = Attempt(task, row, built.program)

    def _outcome_of(self, future: Future[Built], attempts: int) -> Built | None:
        """None means try again: a builder that died may have been killed, or had another task."""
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
        return built

    def _measured(self, attempt: Attempt, future: Future[Result]) -> None:
        task, result = attempt.task, future.result()
        task.tell(attempt.row, attempt.program, result)
        self._time_s["measuring"] += result.busy_s
        latency_ms = result.measurements[0].latency_ms or math.inf
        # Likely finalists are kept, so that they need not be built again.
        if attempt.row == task.candidates.default or latency_ms < 1.1 * (task.best_ms or 0):
            assert attempt.program
            self._programs[task, attempt.row] = attempt.program

    def _finish(self) -> None:
        entries = {task: task.finalists() for task in self._tasks}
        for task, rows in entries.items():
            for row in rows:
                self._ensure_built(task, row)
        # With nothing left to build, a board that is this machine is quiet.
        trials = {self._submit_final(task, rows): task for task, rows in entries.items() if rows}
        while trials:
            for future in self._wait(trials, finishing=True):
                task = trials.pop(future)
                measured = dict(zip(entries[task], future.result().measurements, strict=True))
                task.tell_final(self._blame_fairly(task, measured))
                if not any(m.samples_ms for m in measured.values()) and (rows := task.finalists()):
                    entries[task] = rows
                    trials[self._submit_final(task, rows)] = task
        self._store_sources()

    def _store_sources(self) -> None:
        """For the report, which cannot build a user's own kernel or template again."""
        listings = {}
        for task in self._tasks:
            if (row := task.winner) is None:
                continue
            if source := self._programs[task, row].source:
                task.store_source(source)
            else:
                listings[task] = self._builders.call(task.candidates[row].listing)
        for task, future in listings.items():
            with contextlib.suppress(futures.BrokenExecutor):
                task.store_source(future.result())

    def _blame_fairly(self, task: Task, measured: dict[int, Measurement]) -> dict[int, Measurement]:
        """One crash fails a whole trial, so the Programs that failed together are tried alone."""
        failed = [row for row, m in measured.items() if m.outcome is not Outcome.OK]
        for row in failed if len(measured) > 1 else ():
            future = self._submit_final(task, [row])
            while not self._wait([future], finishing=True):
                pass
            measured[row] = future.result().measurements[0]
        return measured

    def _submit_final(self, task: Task, rows: list[int]) -> Future[Result]:
        programs = [self._ensure_built(task, row) for row in rows]
        return self._client.submit(task.final_trial(rows, programs))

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

    def _wait(self, pending: Any, finishing: bool = False) -> list[Future[Any]]:
        self._check()
        self._report(finishing)
        done = futures.wait(list(pending), POLL_S, futures.FIRST_COMPLETED).done
        return [future for future in pending if future in done]

    def _report(self, finishing: bool) -> None:
        tasks, budget, now = self._tasks, self._budget, self._clock()
        done, new = sum(len(t.done) for t in tasks), sum(t.new_trials for t in tasks)
        total = min(budget.trials, sum(len(task.candidates) for task in tasks))
        by_trials = (total - done) * (now - self._started) / new if new else math.inf
        remaining_s = max(0.0, min(by_trials, budget.seconds - now))
        bests = [task.best_ms * task.weight for task in tasks if task.best_ms]
        self._progress(
            Progress(
                trials=done,
                failures=sum(task.failures for task in tasks),
                best_ms=sum(bests) if len(bests) == len(tasks) else None,
                fraction=1.0 if finishing else min(1.0, max(done / total, now / budget.seconds)),
                remaining_s=remaining_s if remaining_s < math.inf else None,
                finishing=finishing,
            )
        )

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._time_s[name] += time.monotonic() - started
