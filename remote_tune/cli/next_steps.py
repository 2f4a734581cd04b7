"""The command that a user would type next, for the same model and board."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from remote_tune.cards import printable
from remote_tune.cli import models

if TYPE_CHECKING:
    from remote_tune.records.entries import PeerComparison

# A token stays out of what we print.
CARRIED = (*models.TERMS, "ssh", "adb", "key", "tracker", "board", "simulate", "device", "threads")


def retyped(command: str, *more: str, model: str = "") -> str:
    context = click.get_current_context()
    words = ["remote-tune", command, model or " ".join(context.params["words"])]
    for parameter in (x for x in context.command.params if x.name in CARRIED):
        given = context.params[str(parameter.name)]
        values = given if isinstance(given, tuple) else [] if given is None else [given]
        words += [
            x
            for value in values
            if parameter.opts[0] not in more
            for x in (parameter.opts[0], str(value))
        ]
    return shlex.join([*words, *more])


def _say(purpose: str, command: str) -> None:
    click.echo(printable(f"  next      {purpose}:\n            {command}"))


def after_quantizing(output: Path) -> None:
    _say("tune it on the board", retyped("tune", "--time", "10m", model=str(output)))


def after_tuning(comparison: "PeerComparison | None", runtime_title: str) -> None:
    if comparison:
        when = "" if comparison.is_tuned else ", with default schedules"
        click.echo(printable(f"  compared  {comparison.text}{when}"))
    again = " again" if comparison else ""
    _say(f"time it beside {runtime_title}{again}", retyped("compare"))


def after_comparing(comparison: "PeerComparison") -> None:
    if comparison.speedup.is_gain and click.get_current_context().params["image"]:
        _say("export it as a library that takes frames", retyped("export", "-o", "out"))
    elif comparison.speedup.is_gain:
        purpose = "put it in your program, with one added line"
        _say(purpose, retyped("export", "--for", comparison.peer, "-o", "out"))
    else:
        _say(
            "tune it for longer" if comparison.is_tuned else "tune it",
            retyped("tune", "--time", "10m"),
        )
