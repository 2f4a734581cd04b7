"""A model's runs on a session's device, each in the entry point that suits its inputs."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from remote_tune.api.session import Session
from remote_tune.checking.reference import Arrays
from remote_tune.errors import Error, InputError
from remote_tune.graph.model import Model
from remote_tune.graph.samples import RANGES
from remote_tune.lowering.compiling import Compiled
from remote_tune.program.program import FRAME
from remote_tune.tuning.data import run_limit_s
from remote_tune.tuning.model.choices import compile_best
from remote_tune.tuning.results import Execution
from remote_tune.workloads.base import Array
from remote_tune.workloads.conv2d import Conv2d

CHANNELS_LAST = (0, 2, 3, 1)
SIZE_SHARES = (1, 0.25, 0.05, 0)  # of each range. Large inputs may lead past another bound


class Executor:
    def __init__(self, session: Session, model: Model) -> None:
        self._session, self._model = session, model
        self.compiled = functools.cache(
            lambda number: compile_best(model.entries[number], session.target)
        )
        # A large model's weights are too many to keep more.
        self._exposing = functools.lru_cache(maxsize=2)(self._expose)

    def first_run(self, given: Arrays) -> tuple[dict[str, Array], Model, Compiled, Execution]:
        """Time a run from the first state. Missing inputs are made up until the model runs."""
        model, faults, known = self._model, [], self._model.sizes_of(given)
        if is_whole := given.keys() == model.inputs.keys():
            samples: Any = [{}]
        else:
            near = (model.sampler.sizes_near(model.dimensions, x, given=known) for x in SIZE_SHARES)
            tries = ((range_, sizes) for sizes in dict.fromkeys(near) for range_ in RANGES)
            samples = (sample for each in tries for sample in model.sampler.samples(*each))
        for sample in samples:
            inputs = {**sample, **given, **model.initial_state}
            entry = model.entry_for(inputs)
            compiled = self.compiled(model.entries.index(entry))
            try:
                done = self._run(str(model), compiled, inputs, by_launch=True)
                return inputs, entry, compiled, done
            except InputError as fault:
                faults.append(fault)
        names = ", ".join(repr(name) for name in model.inputs if name not in given)
        cure = "" if is_whole else f", whatever values were made up for {names}: give real ones"
        raise InputError(f"{faults[0]}{cure}")

    def __call__(self, names: Collection[str], inputs: Arrays) -> Arrays:
        """Run once, with more tensors as outputs. Returns all results by the file's names."""
        model, states = self._model, self._model.imported.graph.states
        more = frozenset(names).difference(model.imported.outputs, (x.next_name for x in states))
        number = model.entries.index(model.entry_for(inputs))
        form, compiled = self._exposing(number, more) if more else (model, self.compiled(number))
        subject = f"{model}, with its tensors exposed," if more else str(model)
        given = {x: inputs.get(FRAME + x, inputs[x]) for x in (*model.inputs, *model.initial_state)}
        results = by_file_name(form, self._run(subject, compiled, given, samples=1))
        for name in self._orders.keys() & more:
            results[name] = np.ascontiguousarray(results[name].transpose(np.argsort(CHANNELS_LAST)))
        return results

    @functools.cached_property
    def _orders(self) -> dict[str, tuple[int, ...]]:
        """Convolutions keep channels last, and the host restores ONNX's order.

        Kernels that did so for each exposed tensor would take longer to compile than the model.
        """
        imported = self._model.imported
        workloads = (getattr(x, "workload", None) for x in imported.graph.operations)
        has_convolutions = any(isinstance(x, Conv2d) for x in workloads)
        is_reordered = has_convolutions and self._model.path.suffix.lower() == ".onnx"
        images = (name for name, x in imported.tensors.items() if x.rank == len(CHANNELS_LAST))
        return dict.fromkeys(images if is_reordered else (), CHANNELS_LAST)

    def _expose(self, number: int, names: frozenset[str]) -> tuple[Model, Compiled]:
        entry = self._model.entries[number]
        form = entry.exposing(sorted(names), self._orders)
        return form, compile_best(form, self._session.target, entry)

    def _run(self, subject: str, compiled: Compiled, inputs: Arrays, **options: Any) -> Execution:
        given, limit_s = {**inputs, **compiled.constants}, run_limit_s(compiled.operations)
        done = self._session.execute(compiled.program, given, timeout_s=limit_s, **options)
        if done.latency_ms is None:
            raise Error(f"{subject} ended with {done.outcome}: {done.message}")
        return done


def by_file_name(model: Model, done: Execution) -> dict[str, Array]:
    """Key a run's outputs, and the state that it left, as the check does."""
    names = dict(zip(model.imported.outputs, model.output_names, strict=True))
    names |= {state.next_name: state.name for state in model.imported.graph.states}
    return {in_file: done.outputs[ours] for in_file, ours in names.items()}
