"""A model, as the layers that compute it in order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from remote_tune.protocol.program import Buffer, Role
from remote_tune.workloads.base import Array, Operator, Shape, random_values


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. Values with one name share memory, whatever their shapes."""

    name: str
    shape: Shape
    dtype: str
    data: Array | None = field(default=None, repr=False)  # for a constant

    def buffer(self, role: Role, name: str | None = None) -> Buffer:
        return Buffer(self.name if name is None else name, self.dtype, self.shape, role)


@dataclass(frozen=True)
class TunedLayer:
    workload: Operator
    tensors: dict[str, Value]  # by the workload's names for them

    @property
    def values(self) -> list[Value]:
        return list(self.tensors.values())

    def __str__(self) -> str:
        return str(self.workload)


@dataclass(frozen=True)
class GenericLayer:
    """Any other operator, as an unscheduled PrimFunc."""

    operator: str  # one of TVM's names, and never one from the model
    function: Any
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def values(self) -> list[Value]:
        return [*self.inputs, *self.outputs]

    def __str__(self) -> str:
        return f"{self.operator} {'x'.join(map(str, self.outputs[0].shape))}"


Layer = TunedLayer | GenericLayer


@dataclass(frozen=True)
class Model:
    """From `load_model`. Inputs and outputs keep the file's names, shapes and types."""

    name: str
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    layers: tuple[Layer, ...]
    quantized: bool = False
    original: "Model | None" = None  # before a conversion to float16

    def __str__(self) -> str:
        return self.name

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return (
            *(value.buffer(Role.INPUT, name) for name, value in self.inputs.items()),
            *(value.buffer(Role.OUTPUT, name) for name, value in self.outputs.items()),
        )

    @property
    def workloads(self) -> list[Operator]:
        """One for each tuned layer, repeats included."""
        return [layer.workload for layer in self.layers if isinstance(layer, TunedLayer)]

    @property
    def constants(self) -> dict[str, Array]:
        return {value.name: value.data for value in self.values() if value.data is not None}

    @property
    def notes(self) -> list[str]:
        quantized = "the model is quantised, but its layers compute in float: no int8 kernels"
        half = "convolutions and matrix products were converted to float16"
        return [*[quantized] * self.quantized, *[half] * bool(self.original)]

    def values(self) -> Iterator[Value]:
        return (value for layer in self.layers for value in layer.values)

    def sample_inputs(self) -> dict[str, Array]:
        rng, inputs = np.random.default_rng(0), {}
        for tensor in (tensor for tensor in self.tensors if tensor.is_given):
            if np.dtype(tensor.dtype).kind == "f":
                inputs[tensor.name] = random_values(rng, tensor)
            else:  # bytes are pixels; wider integers may be indices, and must stay in range
                top = 256 if tensor.dtype in ("int8", "uint8") else 2
                inputs[tensor.name] = rng.integers(0, top, tensor.shape).astype(tensor.dtype)
        return inputs
