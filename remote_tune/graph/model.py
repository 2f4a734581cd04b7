"""A model as its file gave it, and the layers that our passes make of it."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from remote_tune.expressions.formulas import Formula, Shape
from remote_tune.graph import arithmetic
from remote_tune.graph.entries import Ends, entry_bounds
from remote_tune.graph.graph import Graph, Pass
from remote_tune.graph.imported import Imported
from remote_tune.graph.layers import BuiltIn, Layer, TunedLayer
from remote_tune.graph.operations import Compute, Value
from remote_tune.graph.passes import PASSES
from remote_tune.graph.passes.precision import in_float16
from remote_tune.graph.samples import USUAL, Sampler
from remote_tune.program.program import Buffer, Dimension, Role
from remote_tune.program.sizes import sizes_of
from remote_tune.workloads.base import Array


@dataclass(frozen=True)
class Model:
    """What `load_model` returns. Inputs and outputs keep the file's names, shapes and types.

    A model with run-time sizes may have several entry points, each a Model for lower bounds.
    """

    path: Path
    imported: Imported = field(repr=False)
    is_halved: bool = False  # whether its float32 workloads are converted to float16
    sum: str = ""  # the type of their accumulators; if empty, the device's default
    passes: tuple[Pass, ...] = field(default=PASSES, repr=False)
    # If this is one entry point: its bound for each dimension, and the model that it belongs to.
    highs: Shape = ()
    whole: "Model | None" = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def quantized(self) -> bool:
        return self.imported.is_quantized

    @property
    def inputs(self) -> dict[str, Value]:
        return self.imported.inputs

    @property
    def outputs(self) -> dict[str, Value]:
        """The outputs, each in its own memory even if the file makes it an input or constant."""
        return self.ends.outputs

    @property
    def output_names(self) -> list[str]:
        return self.imported.output_names

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        """The inputs and outputs, at their bounds."""
        return tuple(x for x in self.ends.buffers.values() if x.role in (Role.INPUT, Role.OUTPUT))

    @property
    def dimensions(self) -> tuple[Dimension, ...]:
        """The sizes that each run chooses."""
        every = self.imported.dimensions.values()
        pairs = zip(every, self.highs or [x.high for x in every], strict=True)
        return tuple(dataclasses.replace(x, high=high) for x, high in pairs)

    @cached_property
    def entries(self) -> tuple["Model", ...]:
        """The entry points, largest first."""
        if self.highs or not self.dimensions:
            return (self,)
        return tuple(
            dataclasses.replace(self, highs=x, whole=self) for x in entry_bounds(self.imported)
        )

    def sizes_of(self, inputs: Mapping[str, Array]) -> dict[int, int]:
        """Read dimensions' sizes, by position, from inputs. Raises UsageError if they misfit."""
        return sizes_of(inputs, self.tensors, self.dimensions)

    def entry_for(self, inputs: Mapping[str, Array]) -> "Model":
        """The smallest entry point that holds some inputs. Raises UsageError if none does."""
        sizes = self.sizes_of(inputs)
        wanted = [sizes.get(n, x.high) for n, x in enumerate(self.dimensions)]
        return [x for x in self.entries if all(map(int.__le__, wanted, x.highs))][-1]

    @cached_property
    def ends(self) -> Ends:
        largest = self.entries[0]
        return Ends(self.imported, self.highs) if largest is self else largest.ends

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        """The layers of the largest entry point."""
        if self.entries[0] is not self:
            return self.entries[0].layers
        graph = Graph.of(self.ends.layers(), self.ends.results)
        for rewrite in self.passes:
            graph = rewrite(graph)
        return tuple(in_float16(x, self.sum) if self.is_halved else x for x in graph.layers)

    @property
    def weight_bytes(self) -> int:
        constants = {x for layer in self.layers for x in layer.inputs}
        return sum(x.data.nbytes for x in constants if x.data is not None)

    @property
    def workloads(self) -> list[BuiltIn]:
        """The workload of each tuned layer of each entry point, repeats included."""
        layers = (layer for entry in self.entries for layer in entry.layers)
        return [layer.workload for layer in layers if isinstance(layer, TunedLayer)]

    @property
    def constants(self) -> Mapping[str, Array]:
        """The weights as the layers read them, before any packing."""
        values = (value for layer in self.layers for value in layer.inputs)
        return {value.name: value.data for value in values if value.data is not None}

    @property
    def notes(self) -> list[str]:
        """The remarks on this model's types that hold on any device."""
        notes = arithmetic.float_notes(self.layers) if self.quantized else []
        notes += self.imported.preprocessing.notes
        for name, x in self.imported.frames.items():
            notes.append(f"{name!r} takes frames of {x.frame}: {x.frame_placement}")
        return [*notes, arithmetic.storage_note(self.layers)] if self.is_halved else notes

    def exposing(self, names: Iterable[str], orders: Mapping[str, Shape] = {}) -> "Model":
        """Return the model with more tensors as outputs. Those in `orders` are transposed so."""
        graph, outputs = copy.copy(self.imported.graph), dict(self.imported.outputs)
        graph.operations = list(graph.operations)
        for name in names:
            x = outputs[name] = self.imported.tensors[name]
            if name in orders:
                formula = Formula.of(x.shape, x.at).permuted(orders[name])
                shape = tuple(x.shape[axis] for axis in orders[name])
                outputs[name] = Value(f"{x.name}.exposed{len(outputs)}", shape, x.dtype)
                graph.operations.append(Compute((), outputs[name], formula))
        imported = dataclasses.replace(self.imported, graph=graph, outputs=outputs)
        return dataclasses.replace(self, imported=imported)

    @property
    def initial_state(self) -> dict[str, Array]:
        return {state.name: state.initial for state in self.imported.graph.states}

    def sample_inputs(self, given: Mapping[str, Array] = {}) -> dict[str, Array]:
        """Add random inputs that the model should take to those given, at its largest sizes.

        Wide integers are as small as is valid.
        """
        sizes = self.sampler.sizes_near(self.dimensions, 1, given=self.sizes_of(given))
        return {**next(self.sampler.samples(USUAL, sizes)), **given}

    @cached_property
    def sampler(self) -> Sampler:
        return self.whole.sampler if self.whole else Sampler(self.imported)
