"""What every workload has, and what the built-in operators share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Role
from remote_tune.protocol.messages import MAX_BLOB_BYTES

Array = NDArray[Any]
Shape = tuple[int, ...]

DTYPES = ("float32", "float16", "float64", "int8")
HALF_SUMS = ("float32", "float16")
ACTIVATIONS = {"none": None, "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
REDUCED = 64  # the largest weight that ONNX Runtime's quantiser gives with its reduce_range
MAX_INTEGER_DEPTH = 1 << 16
MAX_FLOPS = 10**13
RANDOM_STEP = 1 << 22


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Expected:
    values: Array
    atol: float
    rtol: float
    # What `atol` would at least be, if the sums were not exact.
    rounding: float = field(default=0.0, kw_only=True)

    def atol_for(self, error_growth: float) -> float:
        """The tolerance for a template that multiplies rounding errors, and so is never exact."""
        return self.atol if error_growth == 1 else max(self.atol, self.rounding) * error_growth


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

    def resized(self, shapes: Mapping[str, Shape]) -> Self:
        """The same built-in workload, for its tensors in other shapes."""
        return replace(self, **shapes)  # type: ignore[type-var]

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
    """Floats in [-1, 1), or small integers."""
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
    sum: str = ""  # for float16: the type of its sums, if not the device's default
    # For int8, whose bias and output are int32:
    scale: float = 0.0  # the output is the sum times this, rounded to int8 before the residual
    zero: int = 0  # taken from each element of the first operand; padding stands for it
    symmetric: bool = False  # no weight is -128, as in TFLite, which is faster on older cores
    reduce_range: bool = False  # no weight is beyond 64 either way, which is faster on x86

    @property
    @abstractmethod
    def operands(self) -> tuple[Buffer, Buffer]: ...

    @property
    @abstractmethod
    def output_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def bias_shape(self) -> Shape:
        """The bias's shape, as it broadcasts against the output."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many products make one output."""

    @abstractmethod
    def products(self, left: Array, right: Array) -> Array:
        """The sums of products, in float64."""

    @property
    def weight_range(self) -> tuple[int, int]:
        """The range of an int8 workload's second operand."""
        return (-REDUCED, REDUCED) if self.reduce_range else (self.symmetric - 128, 127)

    @property
    def flops(self) -> int:
        return 2 * self.depth * math.prod(self.output_shape)

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        summed = "int32" if self.dtype == "int8" else self.dtype
        result = self.dtype if self.scale else summed
        bias = Buffer("bias", summed, (math.prod(self.bias_shape),), Role.CONSTANT)
        residual = Buffer("residual", result, self.output_shape, Role.INPUT)
        output = Buffer("output", result, self.output_shape, Role.OUTPUT)
        optional = (x for x, is_used in ((bias, self.bias), (residual, self.residual)) if is_used)
        return (*self.operands, *optional, output)

    def sample_inputs(self) -> dict[str, Array]:
        if self.dtype == "int8":
            return self._whole_inputs()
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
        if self.dtype == "int8":
            return {"output": Expected(self._whole_answer(left, right, inputs), 0.0, 0.0)}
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
        return {"output": Expected(values, atol, 4 * epsilon, rounding=4 * epsilon * scale)}

    def _whole_inputs(self) -> dict[str, Array]:
        rng, inputs = np.random.default_rng(0), {}
        for tensor in (tensor for tensor in self.tensors if tensor.is_given):
            least, most = (-128, 127) if tensor.dtype == "int8" else (-10_000, 9999)
            if tensor == self.operands[1]:
                least, most = self.weight_range
            inputs[tensor.name] = rng.integers(
                least, most, tensor.shape, np.dtype(tensor.dtype), True
            )
        return inputs

    def _whole_answer(self, left: Array, right: Array, inputs: Mapping[str, Array]) -> Array:
        """A float32 product with ties to even, as ONNX Runtime and XNNPACK requantise."""
        if self.symmetric and right.min() == -128:
            raise UsageError(f"{self.operands[1].name} holds -128: leave out symmetric=yes")
        if self.reduce_range and not -REDUCED <= right.min() <= right.max() <= REDUCED:
            name = self.operands[1].name
            raise UsageError(f"{name} goes beyond {REDUCED}: leave out reduce_range=yes")
        total = self.products(left.astype(np.int16) - self.zero, right).reshape(self.output_shape)
        total += inputs["bias"].reshape(self.bias_shape) if self.bias else 0
        if self.scale:
            total = np.rint(total.astype(np.float32) * np.float32(self.scale)).clip(-128, 127)
        total = total + (inputs["residual"] if self.residual else 0)
        total = total.clip(*ACTIVATIONS[self.activation] or (-math.inf, math.inf))
        return (
            total.clip(-128, 127).astype(np.int8)
            if self.scale
            else total.astype(np.int64).astype(np.int32)
        )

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
        if self.sum and (self.dtype != "float16" or self.sum not in HALF_SUMS):
            raise UsageError(f"sum is {' or '.join(HALF_SUMS)}, and needs dtype=float16")
        if self.dtype != "int8" and (self.scale or self.zero or self.weight_range[0] > -128):
            raise UsageError("scale, zero, symmetric and reduce_range need dtype=int8")
        if not (self.scale == 0 or 1e-30 < self.scale < 1e30) or not -128 <= self.zero <= 127:
            raise UsageError("scale must be a number above 0, and zero -128 to 127")
        if self.dtype == "int8" and self.depth > MAX_INTEGER_DEPTH:
            raise UsageError(f"an int32 sum holds at most {MAX_INTEGER_DEPTH} products of bytes")
        for tensor in self.tensors:
            check_size(tensor)
        if self.flops > MAX_FLOPS:
            raise UsageError(f"that is over {MAX_FLOPS:.0e} operations: use a smaller shape")

    def _text(self, start: str, **own: tuple[object, object]) -> str:
        """Spell the workload, with each option that is not its default. The records hold this."""
        shared = {x.name: (getattr(self, x.name), x.default) for x in fields(Operator)}
        changed = ((name, x) for name, (x, usual) in (own | shared).items() if x != usual)
        return " ".join([start, *(f"{name}={'yes' if x is True else x}" for name, x in changed)])


def largest(values: Array) -> float:
    finite = np.isfinite(values)
    return max(
        float(values.max(initial=0, where=finite)), -float(values.min(initial=0, where=finite))
    )
