"""The inputs on which a model is checked, with the outputs that we and the runtime give."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from remote_tune.checking.allowances import Allowance, difference
from remote_tune.checking.process import CannotRun, Crashed, Rejected
from remote_tune.checking.reference import Arrays, History, Reference
from remote_tune.errors import CheckError, InputError
from remote_tune.expressions.formulas import Shape
from remote_tune.graph.model import Model
from remote_tune.graph.samples import RANGES, USUAL, Range

# Runs the model from the state that is among its inputs, with more of its tensors as outputs.
# Gives them all, and the next state, by the file's names.
Execute = Callable[[Collection[str], Arrays], Arrays]

LATER_RUNS = 2  # of a model with state, when every input is given


@dataclass(frozen=True)
class Case:
    inputs: Arrays  # with those that were fixed as constants, the state, and our random draws
    ours: Arrays
    theirs: Arrays | None = None
    is_made_up: bool = False  # in part or whole
    extra: str = (
        ""  # how a case that only the check tries differs. The model may not be meant for it
    )
    history: History = None
    next_state: Arrays = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        model: Model,
        inputs: Arrays,
        results: Arrays,
        execute: Execute,
        before: "Case | None" = None,
    ) -> "Case":
        """Make the case of a run. `before` is the run that it follows, if any."""
        imported, states = model.imported, model.imported.graph.states
        exposed = execute(imported.draws, inputs) if imported.draws else {}
        known = imported.for_runtime(inputs) | {name: exposed[name] for name in imported.draws}
        ends = [*imported.outputs, *(state.next_name for state in states if state.output)]
        is_hidden = any(
            not state.output and state.next_name in imported.tensors for state in states
        )
        history = (*(before.history or ()), before.inputs) if before else ()
        return cls(
            known,
            {name: results[name] for name in ends},
            history=history if is_hidden else None,
            next_state={state.name: results[state.next_name] for state in states},
        )


class Mismatch(CheckError):
    """Our values are not the runtime's."""


class Undefined(Mismatch):
    """Values differ where made-up inputs led to a NaN, an infinity or an overflow."""


def gather_cases(
    model: Model, first: Case, given: Arrays, reference: Reference, execute: Execute, most: int
) -> tuple[list[Case], str]:
    """Gather `first`, and others with other values, sizes or states, up to `most` in all.

    The second result is why the runtime cannot run the file; no case then has `theirs`.
    Raises CheckError if it can, but takes none of the inputs.
    """
    answered: list[Case] = []
    unanswered: list[Case] = []
    refusals: list[CannotRun] = []
    for candidates in _groups(model, first, given, execute, lambda: [first, *answered][-1]):
        if len(answered) == most:
            break
        for case in candidates:
            if answered or all(isinstance(x, Rejected | Crashed) for x in refusals):
                try:
                    answered.append(replace(case, theirs=reference.run(case.inputs, case.history)))
                    break
                except CannotRun as reason:
                    refusals.append(reason)
            unanswered.append(case)
            if not isinstance(refusals[-1], Rejected | Crashed):
                break
    title = reference.runtime.title
    if answered:
        if not model.imported.graph.states:
            _require_no_state(answered[0], reference)
        # Whichever comes first has the last word, as the run's own inputs would have had.
        return [replace(answered[0], extra=""), *answered[1:]], ""
    if all(isinstance(x, Rejected) for x in refusals):
        which = "any of the inputs that were made up" if first.is_made_up else "these inputs"
        raise CheckError(f"{title} opens the file, but will not run it on {which}: {refusals[0]}")
    return unanswered, f"{title} cannot run the file ({refusals[0]})"


def _groups(
    model: Model, first: Case, given: Arrays, execute: Execute, last: Callable[[], Case]
) -> Iterator[Iterator[Case]]:
    """Yield groups of cases, from each of which the first that the runtime takes is wanted."""
    yield iter([first])
    has_state = any(
        state.next_name in model.imported.tensors for state in model.imported.graph.states
    )
    ranges = RANGES[1:] if first.is_made_up else [USUAL] * LATER_RUNS if has_state else []
    own = model.sizes_of(first.inputs)

    def later(range_: Range) -> Iterator[Case]:
        before = last() if has_state else None
        state = before.next_state if before else model.initial_state
        # LiteRT resets its state tensors when an input's size changes.
        kept = own if first.history is not None else model.sizes_of(given)
        sizes = model.sampler.sizes_near(model.entries[-1].dimensions, 0.4, given=kept, state=state)
        return _candidates(model, given, range_, sizes, execute, before)

    others = dict.fromkeys(_sizes_to_try(model))
    others.pop(tuple(own[n] for n in sorted(own)), None)
    fixed = {name: x for name, x in given.items() if not model.sizes_of({name: x})}
    resized = (_candidates(model, fixed, USUAL, sizes, execute) for sizes in others)
    runs = map(later, ranges)
    # Later runs follow each other, and come first. Otherwise sizes tell more than values do.
    yield from itertools.chain(runs, resized) if has_state else itertools.chain(resized, runs)


def _sizes_to_try(model: Model) -> Iterator[Shape]:
    """Yield the ends of each range, and for each entry point its bounds and odd sizes within."""
    if model.dimensions:
        for shares in ((0,), (0, 1), (1, 0)):
            yield model.sampler.sizes_near(model.dimensions, *shares)
        for entry in reversed(model.entries):
            yield model.sampler.sizes_near(entry.dimensions, 0.7, 0.55)
            yield model.sampler.sizes_near(entry.dimensions, 1)


def _candidates(
    model: Model,
    given: Arrays,
    range_: Range,
    sizes: Shape,
    execute: Execute,
    before: Case | None = None,
) -> Iterator[Case]:
    is_made_up = given.keys() != model.inputs.keys()
    words = [str(range_)] if is_made_up else []
    words += [f"{x.name} {size}" for x, size in zip(model.dimensions, sizes, strict=True)]
    words += ["the state from earlier runs"] if before else []
    for sample in model.sampler.samples(range_, sizes):
        inputs = {**sample, **given, **(before.next_state if before else model.initial_state)}
        try:
            case = Case.of(model, inputs, execute((), inputs), execute, before)
        except InputError:
            continue
        yield replace(case, is_made_up=is_made_up, extra=" and ".join(words))


def _require_no_state(case: Case, reference: Reference) -> None:
    """Each of our runs starts afresh, so the runtime must give the same when it runs again."""
    assert case.theirs
    try:
        again = reference.run(case.inputs)
    except CannotRun:
        return
    for name in case.ours:
        if fault := difference(np.asarray(case.theirs[name]), again[name], Allowance(1e-3)):
            raise Mismatch(
                f"wrong_result: by {reference.runtime.title}, the model keeps state from one run "
                f"to the next, and ours does not: on a later run {name!r} {fault}"
            )
