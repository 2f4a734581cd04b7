"""A model as a front end read it, before any pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from remote_tune.expressions.arrays import Array
from remote_tune.graph.building import GraphBuilder
from remote_tune.graph.operations import Origin, Value
from remote_tune.images.conversion import from_frame
from remote_tune.images.preprocessing import ImageInput, Preprocessing
from remote_tune.program.program import FRAME, Dimension


@dataclass(frozen=True)
class Step:
    """One operator of the file's main graph, with the names of its tensors."""

    origin: Origin
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Imported:
    graph: GraphBuilder
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    fixed: dict[str, Array]  # by the file's names, in its types and shapes
    tensors: dict[str, Value]  # all that the file names, in its own layouts and types
    steps: tuple[Step, ...]  # in order
    scales: dict[str, tuple[float, int]]  # and zero points, of tensors quantised per tensor
    is_quantized: bool
    subgraph: int = 0  # the number of the graph that was read, in a TFLite file
    external_digest: str = ""  # of every byte that was read from other files
    digest: str = ""  # of the file and the request; `load_model` adds it
    dimensions: dict[Value, Dimension] = field(default_factory=dict)  # by the scalar of each
    is_part: bool = False  # whether its inputs are not the file's own
    draws: tuple[str, ...] = ()  # the tensors that are random
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    frames: dict[str, ImageInput] = field(default_factory=dict)  # the inputs that take a camera's
    last_token: tuple[str, ...] = ()  # the outputs that have only the last of the file's rows

    def for_runtime(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """A run's inputs as the file takes them. Each frame is converted, and kept beside that."""
        frames = {FRAME + name: inputs[name] for name in self.frames}
        converted = {name: from_frame(inputs[name], x) for name, x in self.frames.items()}
        return {**inputs, **self.fixed, **frames, **converted}

    @property
    def output_names(self) -> list[str]:
        """The outputs' names, of which none is also an input's."""
        taken = {*self.inputs, *(state.name for state in self.graph.states)}
        return [f"{name}:output" if name in taken else name for name in self.outputs]

    @property
    def architecture(self) -> list[object]:
        """The file's operators, how they are joined, and the shapes of what they start from."""
        makers = {x: n for n, step in enumerate(self.steps) for x in step.outputs}
        shapes = {name: value.shape for name, value in self.tensors.items()}
        return [
            (step.origin.operator, [makers.get(name, shapes.get(name)) for name in step.inputs])
            for step in self.steps
        ]
