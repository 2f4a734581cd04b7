from pathlib import Path
from typing import Any

import click

from remote_tune.cli import options
from remote_tune.protocol.errors import UsageError


@click.command("run")
@options.workload
@options.where
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy", help="Default: random values."
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.npy",
    help="Save the result.",
)
@options.as_json
def command(
    words: tuple[str, ...],
    inputs: tuple[str, ...],
    output: Path | None,
    as_json: bool,
    **where: Any,
) -> int:
    """Run the best recorded schedule, or the default, and verify its values.

    Example: remote-tune run matmul a=64x64 b=64x64 --input a=a.npy --output c.npy
    """
    from remote_tune.tuning.case import checked_arrays
    from remote_tune.tuning.session import Session
    from remote_tune.workloads.arrays import read_named_arrays, write_array
    from remote_tune.workloads.parsing import read_workloads

    workloads, refusals = read_workloads(words), options.Refusals()
    if len(workloads) > 1 and (inputs or output):
        raise UsageError("--input and --output are for one workload, not a list")
    if output and not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: create the folder {output.parent} first")
    given = [tensor for tensor in workloads[0].tensors if tensor.is_given]
    arrays = checked_arrays(read_named_arrays(inputs, (tensor.name for tensor in given)), given)
    with Session(**where) as session:
        for _, result in refusals.passing(workloads, lambda item: session.run(item, arrays)):
            if output:
                write_array(output, result.outputs["output"])
            options.show(result, as_json)
    return refusals.status
