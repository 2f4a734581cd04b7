"""The parts of an output that its graph concatenates, such as boxes and scores.

The runtime moves labels through the last operators of the file, as it would move values.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from remote_tune.checking import kinds
from remote_tune.checking.accuracy import Parts
from remote_tune.checking.pieces import FileOperator
from remote_tune.checking.process import CannotRun
from remote_tune.checking.reference import Arrays, Reference
from remote_tune.workloads.base import Array

MAX_STEPS = 64  # operators that are followed back from the outputs


class Concatenations:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._known = reference, dict[object, Parts]()

    def parts(self, inputs: Arrays, outputs: Arrays) -> Parts:
        """Find the parts of some outputs, which the runtime gave for those inputs."""
        key = tuple(x.shape for x in (*inputs.values(), *outputs.values()))
        if key not in self._known:
            self._known = {key: {}}
            with contextlib.suppress(CannotRun):
                self._known[key] = self._labelled(inputs, list(outputs))
        return self._known[key]

    def _tail(self, outputs: Sequence[str]) -> list[FileOperator]:
        """List the operators between the outputs and each concatenation that they show."""
        wanted, found = set(outputs), list[FileOperator]()
        for x in reversed(self._reference.graph.operators):
            is_followed = x.kind in kinds.JOINING | kinds.REARRANGING | kinds.ELEMENTWISE
            if is_followed and not wanted.isdisjoint(x.outputs) and len(found) < MAX_STEPS:
                wanted.update(x.inputs[:1] if x.kind in kinds.REARRANGING else x.inputs)
                found.append(x)
        joined, tail = set[str](), []
        for x in reversed(found):
            if x.kind in kinds.JOINING or not joined.isdisjoint(x.inputs):
                joined.update(x.outputs)
                tail.append(x)
        return tail

    def _labelled(self, inputs: Arrays, outputs: Sequence[str]) -> Parts:
        reference, names, labels = self._reference, list[str](), dict[str, Array]()
        if not (tail := self._tail(outputs)):
            return {}
        graph, kernels = reference.graph, reference.runtime.usual_kernels
        wanted = {name for x in tail for name in (*x.inputs, *x.outputs)}
        computed = sorted(wanted & graph.makers.keys())
        real = {**inputs, **reference.run_piece(graph.piece(computed, inputs), kernels, inputs)}
        for x in tail:
            if x.kind in kinds.JOINING:
                for name in (name for name in x.inputs if name in real and name not in labels):
                    names.append(name)
                    labels[name] = np.full(real[name].shape, len(names), real[name].dtype)
            sources = [name for name in x.inputs if name in labels]
            if not sources or real[x.outputs[0]].dtype != np.float32:
                continue
            if x.kind not in kinds.ELEMENTWISE:
                given = real | {name: labels[name] for name in sources}
                labels |= reference.run_piece(graph.piece(x.outputs, real), kernels, given)
            elif whole := [n for n in sources if real[n].shape == real[x.outputs[0]].shape]:
                labels[x.outputs[0]] = labels[whole[0]]
        found = dict[str, tuple[tuple[str, ...], Array]]()
        for name in (name for name in outputs if name in labels):
            numbers, places = np.unique(labels[name], return_inverse=True)
            # Whatever has no label came from a constant.
            own = (
                names[int(n) - 1] if n in range(1, len(names) + 1) else "constants"
                for n in numbers.tolist()
            )
            found |= {name: (tuple(own), places)} if len(numbers) > 1 else {}
        return found
