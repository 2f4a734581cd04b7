"""The arguments and options that several commands share."""

import functools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

from remote_tune.cli import models
from remote_tune.errors import Error, UsageError, option

if TYPE_CHECKING:
    from remote_tune.api.models.drop_in import DropIn
    from remote_tune.graph.model import Model
    from remote_tune.workloads.base import Workload

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

PLACES = ("key", "ssh", "adb", "simulate", "tracker", "board")
SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "": 1, "m": 60, "min": 60, "h": 3600}


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def duration(text: str) -> float:
    """Seconds, from text like 90s, 10m or 1h30m."""
    compact = "".join(text.lower().split())
    part = r"([0-9]+(?:\.[0-9]+)?)(ms|min|sec|[smh]|$)"
    if len(compact) > 40 or not re.fullmatch(f"(?:{part})+", compact):
        raise click.BadParameter(f"{text!r} should be a time such as 90s, 10m or 1h30m")
    return sum(float(number) * SECONDS[unit] for number, unit in re.findall(part, compact))


@dataclass(frozen=True)
class Subject:
    """What WORKLOAD names. A model's workloads are its tuned layers."""

    workloads: Sequence["Workload"]
    model: "Model | DropIn | None" = None
    device: str | None = None  # the only kind that can run it


def names_model(words: Sequence[str]) -> bool:
    return Path(" ".join(words).strip()).suffix.lower() in (".onnx", ".tflite")


def read_subject(words: Sequence[str], **terms: Any) -> Subject:
    """The terms are the options that only a model takes."""
    from remote_tune.workloads.parsing import read_workloads

    path = Path(" ".join(words).strip())
    if names_model(words):
        from remote_tune.api.models.loading import load_model

        model = load_model(path, **models.keywords(**terms))
        return Subject(model.workloads, model)
    if terms["shape"] or terms["dtype"]:
        raise UsageError("--shape and --dtype are for models; an operator takes dtype=float16")
    if terms["sum"]:
        raise UsageError("--sum is for models; an operator takes sum=float32 or sum=float16")
    if given := [option(name) for name, value in terms.items() if value]:
        raise UsageError(f"{' and '.join(given)} {'is' if len(given) == 1 else 'are'} for models")
    if path.suffix.lower() == ".toml":
        from remote_tune.workloads.custom.kernel_file import load_kernel

        return Subject([load_kernel(path)], device="opencl")
    return Subject(read_workloads(words))


def complete_workload(context: click.Context, _: object, typed: str) -> list[CompletionItem]:
    names = () if context.params.get("words") else ("conv2d", "matmul")
    operators = [CompletionItem(name) for name in names if typed and name.startswith(typed)]
    return operators or [CompletionItem(typed, "file")]


def complete_profile(*context: Any) -> list[str]:
    from remote_tune.devices.profiles import profile_names

    return [name for name in profile_names() if name.startswith(context[-1])]


def complete_device(*context: Any) -> list[str]:
    return [name for name in ("opencl", "cpu", "best") if name.startswith(context[-1])]


workload_words = together(
    click.argument(
        "words", metavar="WORKLOAD", nargs=-1, required=True, shell_complete=complete_workload
    ),
    *models.OPTIONS,
)


def workload(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command the parameter `subject`."""

    @workload_words
    @functools.wraps(command)
    def reading(words: Sequence[str], **rest: Any) -> Any:
        subject = read_subject(words, **{name: rest.pop(name) for name in models.TERMS})
        return command(subject, **rest | {"device": rest["device"] or subject.device})

    return reading


profile = functools.partial(click.option, metavar="PROFILE", shell_complete=complete_profile)
studies = click.argument("ids", metavar="[ID]...", nargs=-1, type=int)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
max_split = click.option(
    "--max-split", type=int, metavar="N", help="The largest per-thread factor; 16 on a Mali."
)
seed = click.option(
    "--seed", type=click.IntRange(0), default=0, metavar="N", help="For the search."
)
tracker = together(
    click.option(
        "--tracker", metavar="HOST:PORT", help="Default: REMOTE_TUNE_TRACKER, or this machine."
    ),
    click.option(
        "--token",
        metavar="TOKEN",
        help="Default: REMOTE_TUNE_TOKEN, which `ps` does not show, or this machine's.",
    ),
)
device = together(
    click.option(
        "--device",
        metavar="DEVICE",
        help="opencl or cpu; opencl:1, cpu:little; or best, for a model.",
        shell_complete=complete_device,
    ),
    click.option("--threads", type=int, metavar="N", help="CPU threads. Default: one a core."),
)
reach = together(
    click.option("--ssh", metavar="HOST", help="Use the board that your ssh reaches by this name."),
    click.option("--adb", metavar="SERIAL", help="Use this Android device; auto is the only one."),
)
where = together(
    reach,
    click.option(
        "--key", metavar="KEY", help="Use the boards with this key. Default: this machine."
    ),
    tracker,
    click.option(
        "--board", metavar="NAME", help="Use only boards like this one, if a key has several kinds."
    ),
    profile("--simulate", help="Use this machine under a board's limits."),
    device,
    click.option(
        "--priority", type=int, default=0, metavar="N", help="Higher goes first on shared boards."
    ),
)
output_file = click.Path(dir_okay=False, path_type=Path)
output_folder = click.Path(file_okay=False, path_type=Path)


def require_no_board(profile: str | None, where: Mapping[str, Any]) -> None:
    if profile is not None and any(where[flag] is not None for flag in PLACES):
        raise UsageError(
            "--profile stands in for a board: leave out --key, --ssh, --adb and --simulate"
        )


def notice(text: str) -> None:
    click.echo(text, err=True)


def start_log(log: logging.Logger, silent: bool = False) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S", level=logging.ERROR)
    log.setLevel(logging.ERROR if silent else logging.INFO)


def show(result: Any, as_json: bool) -> None:
    click.echo(json.dumps(result.to_json()) if as_json else str(result))


class Refusals:
    """In a list, a workload that the device cannot run is reported, and the others go on."""

    def __init__(self) -> None:
        self.status = 0

    def passing(
        self, workloads: Sequence["Workload"], action: Callable[["Workload"], Any]
    ) -> Iterator[tuple["Workload", Any]]:
        for item in workloads:
            try:
                yield item, action(item)
            except Error as error:
                if len(workloads) == 1:
                    raise
                notice(f"Error: skipped `{item}`: {error}")
                self.status = 1
