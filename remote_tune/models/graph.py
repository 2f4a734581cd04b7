"""Operations in an order in which they can run, with the tensors that are wanted of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from remote_tune.models.layers import TunedLayer
from remote_tune.models.operations import Operation, Value

Step = Operation | TunedLayer


@dataclass(frozen=True)
class Graph:
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def of(cls, steps: Iterable[Step], outputs: Iterable[Value]) -> "Graph":
        """Leaves out the steps that the outputs do not need."""
        wanted, kept = set(outputs := tuple(outputs)), []
        for step in reversed(list(steps)):
            if not wanted.isdisjoint(step.outputs):
                wanted.update(step.inputs)
                kept.append(step)
        return cls(tuple(kept[::-1]), outputs)

    def with_steps(self, steps: Iterable[Step]) -> "Graph":
        return Graph.of(steps, self.outputs)

    @cached_property
    def writers(self) -> dict[Value, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    @cached_property
    def readers(self) -> dict[Value, list[Step]]:
        readers = defaultdict(list)
        for step in self.steps:
            for value in dict.fromkeys(step.inputs):
                readers[value].append(step)
        return readers

    def only_reader(self, value: Value) -> Step | None:
        """The one step that needs a tensor, if the model's user does not need it too."""
        is_private = len(self.readers[value]) == 1 and value not in self.outputs
        return self.readers[value][0] if is_private else None


Pass = Callable[[Graph], Graph]
