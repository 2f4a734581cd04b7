from pathlib import Path
from typing import Any

import click

from remote_tune.cli import models, next_steps, options
from remote_tune.errors import UsageError


@click.command("compare")
@options.workload
@options.where
@click.option(
    "--runtime",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="LIBRARY",
    help="Your own build of the runtime, for the board. Default: the one in its makers' wheel.",
)
@models.inputs("Default: random values, at the largest sizes.")
@models.samples(models.FOR_THE_ERROR)
@models.no_check
@options.as_json
def command(
    subject: options.Subject,
    runtime: Path | None,
    inputs: tuple[str, ...],
    samples: Path | None,
    check: bool,
    as_json: bool,
    **where: Any,
) -> None:
    """Time a model beside ONNX Runtime or LiteRT on the same board, and check both.

    Example: remote-tune compare model.onnx --ssh pi
    """
    from remote_tune.api.session import Session
    from remote_tune.peers.comparing import compare_model

    if not (model := subject.model):
        raise UsageError("compare takes an .onnx or .tflite model")
    arrays = models.read_inputs(inputs, model)
    with Session(**where) as session:
        result = compare_model(
            session, model, arrays, runtime=runtime, samples=samples, check=check
        )
    options.show(result, as_json)
    if not as_json:
        next_steps.after_comparing(result.comparison)
