"""The end of a job: each workload's best few and its default are timed afresh, in turns."""

import dataclasses
import statistics
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome, Result, Timing
from remote_tune.tuning.bench import Bench
from remote_tune.tuning.contest import Contest
from remote_tune.tuning.task import Conclusion, Task


@dataclasses.dataclass(frozen=True)
class _Final:
    task: Task
    rows: list[int]
    contest: Contest


class Finals:
    """`wait` gives those of some futures that have ended, or none after a moment."""

    def __init__(
        self,
        bench: Bench,
        program: Callable[[Task, int], Program],
        wait: Callable[[Collection[Future[Result]]], list[Future[Result]]],
        has_time: Callable[[], bool],
    ) -> None:
        self._bench, self._program, self._wait, self._has_time = bench, program, wait, has_time
        self._heats: dict[Future[Result], _Final] = {}

    def run(self, tasks: Sequence[Task]) -> None:
        # With nothing left to build, a board that is this machine is quiet.
        for task in tasks:
            for row in task.finalists():
                self._program(task, row)
        for task in tasks:
            self._begin(task)
        while self._heats:
            for future in self._wait(self._heats):
                self._judge(self._heats.pop(future), future.result())

    def _begin(self, task: Task) -> None:
        if rows := task.finalists():
            self._go_on(_Final(task, rows, Contest([task.latency_ms(row) for row in rows])))

    def _go_on(self, final: _Final) -> None:
        self._heats[self._submit(final.task, final.rows, final.contest.timing())] = final

    def _submit(self, task: Task, rows: list[int], timing: Timing) -> Future[Result]:
        programs = [self._program(task, row) for row in rows]
        return self._bench.submit(task.trial_in_turns(rows, programs, timing))

    def _judge(self, final: _Final, result: Result) -> None:
        task, rows, contest = final.task, final.rows, final.contest
        measured = self._blame_fairly(final, dict(zip(rows, result.measurements, strict=True)))
        if failed := {row: m for row, m in measured.items() if m.outcome is not Outcome.OK}:
            for row, failure in failed.items():
                task.disqualify(row, failure)
            return self._begin(task)
        contest.add([*measured.values()], self._bench.is_disturbed(result, statistics.fmean))
        if not contest.is_over(self._has_time()):
            return self._go_on(final)
        for entrant, row in enumerate(rows):
            task.retime(row, contest.samples_ms(entrant), contest.disturbed)
        best, has_default = contest.winner, rows[0] == task.candidates.default
        default = (contest.samples_ms(0), contest.speedup(best)) if has_default else ((), None)
        return task.conclude(Conclusion(rows[best], contest.samples_ms(best), *default))

    def _blame_fairly(
        self, final: _Final, measured: dict[int, Measurement]
    ) -> dict[int, Measurement]:
        """One crash fails a whole trial, so the Programs that failed together are tried alone."""
        failed = [row for row, m in measured.items() if m.outcome is not Outcome.OK]
        for row in failed if len(measured) > 1 else ():
            future = self._submit(final.task, [row], final.contest.timing())
            while not self._wait([future]):
                pass
            measured[row] = future.result().measurements[0]
        return measured
