from pathlib import Path
from typing import Any

import click

from remote_tune.cli import models, options
from remote_tune.errors import UsageError


@click.command("export")
@options.workload
@options.where
@options.profile("--profile", help="Export for a board that is not there.")
@click.option("-o", "--output", type=options.output_folder, required=True, metavar="DIR")
@click.option(
    "--name", default="model", show_default=True, help="Of the library and its functions."
)
@click.option("--os", "system", metavar="linux|android", help="With --profile. Default: its own.")
@models.inputs(models.FOR_THE_CHECK)
@models.no_check
def command(
    subject: options.Subject,
    profile: str | None,
    output: Path,
    name: str,
    system: str | None,
    inputs: tuple[str, ...],
    check: bool,
    **where: Any,
) -> None:
    """Write a C library, its header, an example and a Python module, from the best records.

    With --for, the library also goes into a program that calls that runtime, with one added line.

    Example: remote-tune export model.onnx --profile rk3399 -o out
    """
    from remote_tune.api.session import Session
    from remote_tune.export.folder import prepare_folder
    from remote_tune.export.library import check_name, export_library, writes_onnx

    check_name(name := name.strip())
    options.require_no_board(profile, where)
    if len(subject.workloads) > 1 and not subject.model:
        raise UsageError("export takes one operator, model or kernel, not a list")
    arrays = models.inputs_to_check(inputs, subject.model)
    what = subject.model or subject.workloads[0]
    terms: dict[str, Any] = {"name": name, "inputs": arrays, "os": system, "check": check}
    if profile is not None:
        terms |= {"device": where["device"], "threads": where["threads"]}
        exported = export_library(what, output, profile, **terms)
    else:
        # Only the board can say whether it has OpenCL, and reaching it takes a while.
        is_cpu = (where["device"] or "").strip().lower().startswith("cpu")
        prepare_folder(output, name, not is_cpu, writes_onnx(what))
        with Session(**where) as session:
            exported = export_library(what, output, session, **terms)
    click.echo(exported)
