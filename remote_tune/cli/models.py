"""The options that a model takes, and how its results are shown."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from remote_tune.errors import UsageError

if TYPE_CHECKING:
    from remote_tune.api.models.drop_in import DropIn
    from remote_tune.api.models.results import ModelResult
    from remote_tune.graph.model import Model
    from remote_tune.workloads.base import Workload

TERMS = (
    "shape",
    "dim",
    "max_length",
    "state",
    "fix",
    "cut_at",
    "signature",
    "dtype",
    "sum",
    "for_runtime",
    *("image", "fit", "mean", "std", "order", "last_token"),
)
FLOATS = click.Choice(["float32", "float16"], case_sensitive=False)
# How the file is read, and how photos fill its inputs.
FILE_OPTIONS = (
    click.option(
        "--shape",
        multiple=True,
        metavar="NAME=1x3x224x224",
        help="The sizes of a model's input. With a range, such as 16..960, each run chooses.",
    ),
    click.option(
        "--dim",
        multiple=True,
        metavar="NAME=N|LOW..HIGH",
        help="A size by the file's name for it, in every input that has it.",
    ),
    click.option(
        "--max-length",
        type=click.IntRange(1),
        metavar="N",
        help="The bound of a size that the data decides, where the model sets none. Default: 1024.",
    ),
    click.option(
        "--fix",
        multiple=True,
        metavar="NAME=VALUE",
        help="Make a model's input a constant: a number or a .npy file.",
    ),
    click.option("--cut-at", multiple=True, metavar="NAME", help="End a model at that tensor."),
    click.option("--signature", metavar="NAME", help="Which of a TFLite file's signatures."),
    click.option(
        "--for",
        "for_runtime",
        type=click.Choice(["onnxruntime", "litert"], case_sensitive=False),
        help="As a drop-in for the model's own runtime, which keeps what we cannot compile.",
    ),
    click.option(
        "--fit",
        type=click.Choice(["stretch", "letterbox", "crop"], case_sensitive=False),
        help="How a photo or a frame fills the input. Default: stretch.",
    ),
    click.option("--mean", metavar="A,B,C", help="Taken from pixels of 0 to 255. Default: 0."),
    click.option("--std", metavar="A,B,C", help="What they are then divided by. Default: 255."),
    click.option(
        "--order",
        type=click.Choice(["rgb", "bgr"], case_sensitive=False),
        help="Of the model's channels. Default: rgb.",
    ),
)
OPTIONS = (
    *FILE_OPTIONS,
    click.option(
        "--image",
        multiple=True,
        metavar="NAME=FORMAT:WxH",
        help="That input takes a camera's frames: rgb, bgr, gray, nv12, nv21 or yuyv.",
    ),
    click.option(
        "--state",
        multiple=True,
        metavar="OUTPUT=INPUT",
        help="Keep that output as the next run's input, and hide both. * matches on both sides.",
    ),
    click.option(
        "--last-token",
        multiple=True,
        metavar="OUTPUT",
        help="Compute that output, such as a decoder's logits, for the last token only.",
    ),
    click.option("--dtype", type=FLOATS, help="Convert a model's layers."),
    click.option("--sum", type=FLOATS, help="With --dtype float16: the type of their sums."),
)
FOR_THE_CHECK = "For the check of a model's values. Default: random values."
FOR_THE_ERROR = "Photos, .npy or .npz files, on which to measure a model's error."
T = TypeVar("T")
TRUTHS = {"true": True, "false": False}

all_layers = click.option("--all-layers", is_flag=True, help="Show each of a model's layers.")
no_check = click.option(
    "--no-check",
    "check",
    is_flag=True,
    flag_value=False,
    default=True,
    help="Do not compare a model's values with ONNX Runtime's or LiteRT's.",
)


def inputs(text: str) -> Callable[[Any], Any]:
    text = f"A .npy file; for a model, also a photo or a frame. {text}"
    return click.option("--input", "inputs", multiple=True, metavar="NAME=FILE", help=text)


def samples(text: str, required: bool = False) -> Callable[[Any], Any]:
    folder = click.Path(path_type=Path)
    return click.option("--samples", type=folder, required=required, metavar="FOLDER", help=text)


def keywords(
    shape: Sequence[str],
    dim: Sequence[str],
    max_length: int | None,
    fix: Sequence[str],
    mean: str | None,
    std: str | None,
    state: Sequence[str] = (),
    image: Sequence[str] = (),
    **others: Any,
) -> dict[str, Any]:
    """Turn the options into `load_model`'s."""
    from remote_tune.graph.building import MAX_LENGTH

    fixed: dict[str, Any] = {}
    for pair in fix:
        name, _, text = (part.strip() for part in pair.partition("="))
        if name.lower() in map(str.lower, fixed):
            raise UsageError(f"--fix {name} is given twice: keep one")
        if not name or (value := _fixed_value(text)) is None:
            raise UsageError(f"--fix {pair} should be NAME=NUMBER or NAME=FILE.npy")
        fixed[name] = value
    return others | {
        "shapes": named_values(
            "--shape", shape, _shape, "NAME=1x3x224x224, or NAME=1x3x48x16..960"
        ),
        "fix": fixed,
        "dims": named_values("--dim", dim, _size, "NAME=128, or NAME=1..256"),
        "max_length": max_length or MAX_LENGTH,
        "state": named_values("--state", state, str, "OUTPUT=INPUT"),
        "image": named_values("--image", image, str, "NAME=nv12:1920x1080"),
        "mean": _numbers(mean),
        "std": _numbers(std),
    }


def _numbers(text: str | None) -> list[str] | None:
    return None if text is None else text.strip("()[] ").replace(",", " ").split()


def named_values(
    flag: str, pairs: Sequence[str], read: Callable[[str], T], form: str
) -> dict[str, T]:
    """Read each NAME=VALUE. `read` raises ValueError for a value that it cannot take."""
    values: dict[str, T] = {}
    for pair in pairs:
        name, _, text = (part.strip() for part in pair.rpartition("="))
        if name in values:
            raise UsageError(f"{flag} {name} is given twice: keep one")
        with contextlib.suppress(ValueError):
            values |= {name: read(text)} if name and text else {}
        if name not in values:
            raise UsageError(f"{flag} {pair} should look like {form}")
    return values


def _shape(text: str) -> list[int | tuple[int, int]]:
    return list(map(_size, re.split("[xX\N{MULTIPLICATION SIGN},*]", text.strip("()[] "))))


def _size(text: str) -> int | tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,12})(?:\.\.([0-9]{1,12}))?", "".join(text.split()))):
        raise ValueError(text)
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _fixed_value(text: str) -> Any:
    from remote_tune.workloads.arrays import read_array

    if text.lower().endswith(".npy"):
        values = read_array(Path(text).expanduser() if text.startswith("~/") else Path(text))
        return values if values.dtype.kind in "biuf" else None
    with contextlib.suppress(ValueError):
        if -(1 << 63) <= int(text) < 1 << 64:
            return int(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return TRUTHS.get(text.lower())


def read_inputs(pairs: Sequence[str], subject: "Model | DropIn | Workload") -> dict[str, Any]:
    from remote_tune.api.models.inputs import given_inputs
    from remote_tune.workloads.arrays import checked_arrays, named_paths, read_array
    from remote_tune.workloads.base import Workload

    given = [tensor for tensor in subject.tensors if tensor.is_given]
    sources = named_paths("--input", pairs, [tensor.name for tensor in given])
    if not isinstance(subject, Workload):
        return given_inputs(subject, sources)
    return checked_arrays({name: read_array(path) for name, path in sources.items()}, given)


def inputs_to_check(pairs: Sequence[str], model: "Model | DropIn | None") -> dict[str, Any]:
    if pairs and not model:
        raise UsageError("here --input is for a model; `run` takes an operator's inputs")
    return read_inputs(pairs, model) if model else {}


def require_model_unless(check: bool, model: "Model | DropIn | None") -> None:
    if not check and not model:
        raise UsageError("--no-check is for a model: an operator or a kernel is always checked")


def show(result: "ModelResult", as_json: bool, all_layers: bool, **more_json: Any) -> None:
    from remote_tune.cards import printable

    click.echo(json.dumps(result.to_json() | more_json) if as_json else result.text(all_layers))
    if as_json and result.checked_against is None:
        click.echo(printable(result.verdict.text), err=True)
