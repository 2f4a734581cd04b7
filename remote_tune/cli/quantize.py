import contextlib
import re
from pathlib import Path
from typing import Any

import click

from remote_tune.cli import models, next_steps, options


def share(text: str) -> float:
    """Read 2% or 0.02."""
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)(%?)", "".join(text.split()))
    value = float(match[1]) / (100 if match[2] else 1) if match else 0
    if not 0 < value < 1:
        raise click.BadParameter(f"{text!r} should be a share such as 2% or 0.02, under 100%")
    return value


@click.command("quantize")
@click.argument("words", metavar="MODEL", nargs=-1, required=True, type=click.Path())
@models.samples("Photos, .npy or .npz files: half calibrate, and half measure the error.", True)
@click.option(
    "--max-error",
    type=share,
    default="2%",
    show_default=True,
    metavar="SHARE",
    help="Of each output, against the float model.",
)
@click.option("-o", "--output", type=options.output_file, required=True, metavar="FILE")
@options.together(*models.FILE_OPTIONS)
@options.where
@options.profile("--profile", help="Use estimates for a board that is not there.")
@options.as_json
def command(
    words: tuple[str, ...],
    samples: Path,
    max_error: float,
    output: Path,
    profile: str | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Write the fastest mix of int8 and float layers that is still accurate.

    Example: remote-tune quantize model.onnx --samples photos --ssh pi -o small.onnx
    """
    from remote_tune.api.session import Session
    from remote_tune.cli.progress import Display
    from remote_tune.quantizing.job import quantize_model

    terms = models.keywords(**{x: where.pop(x) for x in models.TERMS if x in where})
    terms |= {"max_error": max_error, "device": where["device"], "threads": where["threads"]}
    options.require_no_board(profile, where)
    with contextlib.ExitStack() as stack:
        display = stack.enter_context(Display())
        terms |= {"progress": display.step, "notify": display.notice}
        place: Any = profile or where["simulate"]
        if any(where[flag] is not None for flag in options.PLACES if flag != "simulate"):
            place = stack.enter_context(Session(**where, notify=display.notice))
        result = quantize_model(" ".join(words).strip(), samples, output, place, **terms)
    options.show(result, as_json)
    if not as_json:
        next_steps.after_quantizing(output)
