"""The live progress bar, or plain lines where standard error is not a terminal."""

import datetime
import time

import rich.console
import rich.progress

from remote_tune.cards import counted
from remote_tune.schedules.limits import Target
from remote_tune.tuning.job import Progress
from remote_tune.tuning.results import target_text

FIRST_GAP_S, GAP_GROWTH, LONGEST_GAP_S = 10.0, 1.5, 600.0


def describe(progress: Progress) -> str:
    parts = [counted(progress.trials, "trial")]
    if progress.failures:
        parts.append(f"{progress.failures} failed")
    if progress.best_ms:
        gain = f", {progress.speedup.text()}" if progress.speedup else ""
        parts.append(f"best {progress.best_ms:.4g} ms{gain}")
    if progress.disturbed:
        parts.append("the board is disturbed")
    if progress.finishing:
        parts.append("re-measuring the finalists")
    elif progress.remaining_s is not None:
        parts.append(f"{datetime.timedelta(seconds=round(progress.remaining_s))} left")
    return ", ".join(parts)


class Display:
    def __init__(self) -> None:
        self._console = rich.console.Console(stderr=True, markup=False, highlight=False)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.BarColumn(24),
            rich.progress.TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("starting", total=1.0)
        self._next_line_at, self._gap_s = 0.0, FIRST_GAP_S
        self._has_begun, self._stage = False, ""

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def notice(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def step(self, stage: str, done: int, total: int) -> None:
        """Show a job that goes in stages. A log gets a line for each, and more for a long one.

        The first reads the user's files. It gets none unless it is long, so an error stands alone.
        """
        if not self._stage:
            self._stage, self._next_line_at = stage, time.monotonic() + FIRST_GAP_S
        self._bar.update(self._task, completed=done / total, description=stage)
        if self._bar.disable and (stage != self._stage or time.monotonic() > self._next_line_at):
            self.notice(f"{stage}: {done} of {total}" if stage == self._stage else stage)
            self._stage, self._next_line_at = stage, time.monotonic() + FIRST_GAP_S

    def update(self, progress: Progress, target: Target) -> None:
        if not self._has_begun:
            self.notice(f"tuning on {target_text(target)}")
            self._has_begun = True
        text = describe(progress) + (" (simulated)" if target.device.simulated else "")
        self._bar.update(self._task, completed=min(progress.fraction, 0.999), description=text)
        if self._bar.disable and progress.trials and time.monotonic() > self._next_line_at:
            # Ever fewer, so that a long job's log stays short.
            self._next_line_at = time.monotonic() + self._gap_s
            self._gap_s = min(self._gap_s * GAP_GROWTH, LONGEST_GAP_S)
            self.notice(text)
