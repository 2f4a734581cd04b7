"""What every workload has, and what the built-in operators share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Role
from remote_tune.protocol.messages import MAX_BLOB_BYTES

Array = NDArray[Any]
Shape = tuple[int, ...]

DTYPES = ("float32", "float16", "float64")
ACTIVATIONS = {"none": None, "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
MAX_FLOPS = 10**13
RANDOM_STEP = 1 << 22


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Expected:
    values: Array
    atol: float
    rtol: float


class Workload(ABC):
    """Something to compute. Its text names it in the records."""

    # A user's own tolerances, for the workloads that take them.
    atol: float | None = None
    rtol: float | None = None

    @abstractmethod
    def __str__(self) -> str: ...

    @property
    @abstractmethod
    def tensors(self) -> tuple[Buffer, ...]:
        """Its inputs, constants and outputs."""

    @property
    def results(self) -> list[Buffer]:
        return [tensor for tensor in self.tensors if tensor.is_result]

    @property
    def unreferenced(self) -> list[Buffer]:
        """The results that `reference` never gives. The default schedule's then count as right."""
        return []

    @property
    def flops(self) -> int:
        """Two for each multiply-add of the plain algorithm; 0 if that is not known."""
        return 0

    def sample_inputs(self) -> dict[str, Array]:
        """The same values on every call."""
        rng = np.random.default_rng(0)
        return {t.name: random_values(rng, t) for t in self.tensors if t.is_given}

    @abstractmethod
    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Expected]:
        """The right outputs, and how far from them a right kernel may be."""


def check_size(tensor: Buffer) -> Buffer:
    if min(tensor.shape, default=1) < 1:
        raise UsageError(f"{tensor.name}={shape_text(tensor.shape)} has an empty axis")
    if tensor.nbytes >= MAX_BLOB_BYTES:
        raise UsageError(
            f"{tensor.name} would take {tensor.nbytes >> 20} MiB of memory, and a tensor "
            f"must be under {MAX_BLOB_BYTES >> 20} MiB: use a smaller shape"
        )
    return tensor


def random_values(rng: np.random.Generator, tensor: Buffer) -> Array:
    """Floats in [-1, 1), or small whole numbers."""
    values = np.empty(tensor.size, tensor.dtype)
    for start in range(0, tensor.size, RANDOM_STEP):
        part = values[start : start + RANDOM_STEP]
        is_float = values.dtype.kind == "f"
        part[:] = rng.uniform(-1, 1, part.size) if is_float else rng.integers(0, 16, part.size)
    return values.reshape(tensor.shape)


@dataclass(frozen=True, kw_only=True)
class Operator(Workload):
    """A sum of products of two tensors, then a bias, a residual and an activation."""

    bias: bool = False
    residual: bool = False
    activation: str = "none"
    dtype: str = "float32"

    @property
    @abstractmethod
    def operands(self) -> tuple[Buffer, Buffer]: ...

    @property
    @abstractmethod
    def output_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def bias_shape(self) -> Shape:
        """As it broadcasts against the output."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many products make one output."""

    @abstractmethod
    def products(self, left: Array, right: Array) -> Array:
        """The sums of products, in float64."""

    @property
    def flops(self) -> int:
        return 2 * self.depth * math.prod(self.output_shape)

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        bias = Buffer("bias", self.dtype, (math.prod(self.bias_shape),), Role.CONSTANT)
        residual = Buffer("residual", self.dtype, self.output_shape, Role.INPUT)
        output = Buffer("output", self.dtype, self.output_shape, Role.OUTPUT)
        return (*self.operands, *[bias] * self.bias, *[residual] * self.residual, output)

    def sample_inputs(self) -> dict[str, Array]:
        inputs = super().sample_inputs()
        if self.dtype == "float16":
            # Rounding in a long half-precision sum would hide a missing term. Sums of -1, 0 and 1
            # are exact in any order.
            inputs = {name: np.rint(values * np.float16(1.4)) for name, values in inputs.items()}
        # Outputs of about 3 exercise both ends of relu6. A power of two keeps the sums exact.
        inputs[self.operands[1].name] *= 2.0 ** round(math.log2(8 / math.sqrt(self.depth)))
        return inputs

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Expected]:
        left, right = (inputs[operand.name] for operand in self.operands)
        with np.errstate(all="ignore"):
            total = self.products(left, right).reshape(self.output_shape)
            scale = max(largest(total), largest(left) * largest(right))
            if self.bias:
                total += inputs["bias"].reshape(self.bias_shape)
                scale = max(scale, largest(inputs["bias"]))
            if self.residual:
                total += inputs["residual"]
            if limits := ACTIVATIONS[self.activation]:
                np.clip(total, *limits, out=total)
            values = total.astype(self.dtype, copy=False)
        precision = np.finfo(self.dtype)
        epsilon = float(precision.eps)
        # Rounding errors add up like a random walk, each as large as the running sum allows.
        atol = 4 * epsilon * math.sqrt(self.depth) * scale + float(precision.tiny)
        if self.dtype == "float16" and self._is_exact(inputs, scale):
            atol = 0.0
        return {"output": Expected(values, atol, 4 * epsilon)}

    def _is_exact(self, inputs: Mapping[str, Array], scale: float) -> bool:
        """Whether every partial sum is a small multiple of one power of two."""
        right = self.operands[1].name
        unit = largest(inputs[right])
        if math.frexp(unit)[0] != 0.5 or scale > 1024 * min(unit, 1.0):
            return False
        steps = {name: unit if name == right else 1.0 for name in inputs}
        return all(np.isin(np.abs(x), (0, steps[name])).all() for name, x in inputs.items())

    def _check_sizes(self) -> None:
        if self.dtype not in DTYPES or self.activation not in ACTIVATIONS:
            raise UsageError(f"dtype is one of {DTYPES}, and activation of {tuple(ACTIVATIONS)}")
        for tensor in self.tensors:
            check_size(tensor)
        if self.flops > MAX_FLOPS:
            raise UsageError(f"that is over {MAX_FLOPS:.0e} operations: use a smaller shape")

    def _tail_text(self) -> list[str]:
        return [
            *["bias=yes"] * self.bias,
            *["residual=yes"] * self.residual,
            *[f"activation={self.activation}"] * (self.activation != "none"),
            *[f"dtype={self.dtype}"] * (self.dtype != "float32"),
        ]


def largest(values: Array) -> float:
    finite = np.isfinite(values)
    return max(
        float(values.max(initial=0, where=finite)), -float(values.min(initial=0, where=finite))
    )
