from collections.abc import Iterable
from typing import Any

import click

from remote_tune.cli import models, options
from remote_tune.errors import UsageError


@click.command("run")
@options.workload
@options.where
@models.inputs("Default: random values.")
@click.option(
    "--output", "outputs", multiple=True, metavar="[NAME=]FILE.npy", help="Save a result."
)
@models.all_layers
@options.as_json
def command(
    subject: options.Subject,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    all_layers: bool,
    as_json: bool,
    **where: Any,
) -> int:
    """Run the best recorded schedules, or the defaults, and verify the values.

    Example: remote-tune run matmul a=64x64 b=64x64 --input a=a.npy --output c.npy
    """
    from remote_tune.api.session import Session
    from remote_tune.workloads.arrays import named_paths, write_array

    model, refusals = subject.model, options.Refusals()
    if not model and len(subject.workloads) > 1 and (inputs or outputs):
        raise UsageError("--input and --output are for one workload, not a list")
    tensors = (model or subject.workloads[0]).tensors
    arrays = models.read_inputs(inputs, tensors)
    targets = named_paths("--output", outputs, [t.name for t in tensors if t.is_result])
    for path in targets.values():
        if not path.parent.is_dir() or path.is_dir():
            raise UsageError(f"cannot write {path}: name a file, and create the folder first")
    with Session(**where) as session:
        results: Iterable[Any]
        if model:
            from remote_tune.models.running import run_model

            results = [run_model(session, model, arrays)]
        else:
            passing = refusals.passing(subject.workloads, lambda item: session.run(item, arrays))
            results = (result for _, result in passing)
        for result in results:
            for name, path in targets.items():
                write_array(path, result.outputs[name])
            if model:
                models.show(result, as_json, all_layers)
            else:
                options.show(result, as_json)
    return refusals.status
