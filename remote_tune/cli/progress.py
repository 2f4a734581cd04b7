"""The live progress bar, or plain lines where standard error is not a terminal."""

import datetime
import time

import rich.console
import rich.progress

from remote_tune.cards import counted
from remote_tune.tuning.job import Progress

LINE_EVERY_S = 10.0


def describe(progress: Progress) -> str:
    parts = [counted(progress.trials, "trial")]
    if progress.failures:
        parts.append(f"{progress.failures} failed")
    if progress.best_ms:
        parts.append(f"best {progress.best_ms:.4g} ms")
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
        self._printed_at = -LINE_EVERY_S
        self.heading = ""  # printed once the job is known to be under way
        self.suffix = ""

    def __enter__(self) -> "Display":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def notice(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def update(self, progress: Progress) -> None:
        if self.heading:
            self.notice(self.heading)
            self.heading = ""
        text = describe(progress) + self.suffix
        self._bar.update(self._task, completed=min(progress.fraction, 0.999), description=text)
        if (
            self._bar.disable
            and progress.trials
            and time.monotonic() > self._printed_at + LINE_EVERY_S
        ):
            self._printed_at = time.monotonic()
            self.notice(text)
