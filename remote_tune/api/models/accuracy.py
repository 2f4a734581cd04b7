"""A model's error on a board, over samples, against its file in its own runtime."""

import contextlib
from collections.abc import Callable, Iterable

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.execution import Executor
from remote_tune.api.models.inputs import front_of
from remote_tune.api.models.partition import PROBE_LIMIT_S
from remote_tune.api.session import Session
from remote_tune.checking.accuracy import Accuracy, Tally
from remote_tune.checking.cases import Case
from remote_tune.checking.concatenations import Concatenations
from remote_tune.checking.process import CannotRun, RemoteFile
from remote_tune.checking.reference import Arrays, Reference
from remote_tune.errors import Error
from remote_tune.graph.model import Model


def accuracy_on(session: Session, model: Model | DropIn, samples: Iterable[Arrays]) -> Accuracy:
    """Run each sample on both sides, from the first state."""
    imported, tally = front_of(model).imported, Tally()
    outputs = model.outline.outputs if isinstance(model, DropIn) else list(imported.outputs)
    with contextlib.ExitStack() as stack:
        file = RemoteFile(model.path, PROBE_LIMIT_S, imported.subgraph)
        reference = Reference(
            stack.enter_context(contextlib.closing(file)),
            outputs,
            imported.draws,
            last_token=imported.last_token,
        )
        concatenations, run = Concatenations(reference), _runner(session, model, stack)
        for case in map(run, samples):
            try:
                theirs = reference.run(case.inputs, case.history)
            except CannotRun as reason:
                raise Error(f"{file.runtime.title} cannot run {model}: {reason}") from None
            right = {name: theirs[name] for name in outputs}
            tally.add(case.ours, right, concatenations.parts(case.inputs, right))
    return tally.accuracy()


def _runner(
    session: Session, model: Model | DropIn, stack: contextlib.ExitStack
) -> Callable[[Arrays], Case]:
    parts = model.parts if isinstance(model, DropIn) else (model,)
    executors = [Executor(session, part) for part in parts]

    def run_part(number: int, given: Arrays) -> Case:
        execute, inputs = executors[number], {**given, **parts[number].initial_state}
        return Case.of(parts[number], inputs, execute((), inputs), execute)

    if not isinstance(model, DropIn) or not model.stayed:
        return lambda sample: run_part(0, sample)
    host = stack.enter_context(model.on_host())

    def run(sample: Arrays) -> Case:
        known = dict(inputs := {**sample, **model.front.imported.fixed})
        for number, part in enumerate(parts):
            known |= run_part(number, host.compute(list(part.inputs), known)).ours
        return Case(inputs, host.compute(model.outline.outputs, known))

    return run
