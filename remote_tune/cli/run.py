import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from remote_tune.cli import models, options
from remote_tune.errors import UsageError

if TYPE_CHECKING:
    from remote_tune.api.session import Session


@click.command("run")
@options.workload_words
@options.where
@models.inputs("Default: random values.")
@click.option(
    "--output", "outputs", multiple=True, metavar="[NAME=]FILE.npy", help="Save a result."
)
@models.samples(models.FOR_THE_ERROR)
@models.no_check
@models.all_layers
@options.as_json
def command(
    words: tuple[str, ...],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    samples: Path | None,
    check: bool,
    all_layers: bool,
    as_json: bool,
    **where: Any,
) -> int:
    """Run the best recorded schedules, or the defaults, and verify the values.

    Example: remote-tune run matmul a=64x64 b=64x64 --input a=a.npy --output c.npy
    """
    terms = {name: where.pop(name) for name in models.TERMS}
    is_here = not any(where.get(flag) for flag in ("key", "ssh", "adb"))
    with _opening(where, is_early=is_here and options.names_model(words)) as open_session:
        subject = options.read_subject(words, **terms)
        models.require_model_unless(check, subject.model)
        where["device"] = where["device"] or subject.device
        if samples and not subject.model:
            raise UsageError("--samples is for a model")
        return _run(subject, open_session, inputs, outputs, samples, check, as_json, all_layers)


@contextlib.contextmanager
def _opening(where: dict[str, Any], is_early: bool) -> Iterator[Callable[[], "Session"]]:
    """A private tracker and server take as long to start as a model does to read."""
    from remote_tune.api.session import Session

    if not is_early:
        yield lambda: Session(**where)
        return
    held: list[str] = []  # a model that is refused gets one line
    notify: Callable[[str], None] = held.append

    def opened() -> Session:
        nonlocal notify
        session, notify = future.result(), options.notice
        for text in held:
            notify(text)
        return session

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(Session, **where, notify=lambda text: notify(text))
        try:
            yield opened
        finally:
            if not future.exception():
                future.result().close()


def _run(
    subject: options.Subject,
    open_session: Callable[[], "Session"],
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    samples: Path | None,
    check: bool,
    as_json: bool,
    all_layers: bool,
) -> int:
    from remote_tune.api.models.inputs import Samples
    from remote_tune.outputs import prepare_output
    from remote_tune.workloads.arrays import named_paths, write_array

    model, refusals = subject.model, options.Refusals()
    if not model and len(subject.workloads) > 1 and (inputs or outputs):
        raise UsageError("--input and --output are for one workload, not a list")
    tensors = (model or subject.workloads[0]).tensors
    arrays = models.read_inputs(inputs, model or subject.workloads[0])
    given = Samples(model, samples, options.notice) if model and samples else None
    targets = named_paths("--output", outputs, [t.name for t in tensors if t.is_result])
    for path in targets.values():
        if not path.parent.is_dir() or path.is_dir():
            raise UsageError(f"cannot write {path}: name a file, and create the folder first")
        prepare_output(path)
    if len({path.resolve() for path in targets.values()}) < len(targets):
        raise UsageError("--output names one file for two results: give each its own")
    with open_session() as session:
        results: Iterable[Any]
        if model:
            from remote_tune.api.models.running import run_model

            results = [run_model(session, model, arrays, samples=given, check=check)]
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
