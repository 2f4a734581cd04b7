"""One operator of a file as its converter sees it, and the table of converters.

It notes which inputs and options were read, so that any other is refused and never ignored.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from remote_tune.expressions import functions
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import Extent, clamp
from remote_tune.expressions.nodes import Expr, Node, apply, make, select
from remote_tune.frontends.request import NotConstant
from remote_tune.frontends.tflite import file
from remote_tune.frontends.tflite.scales import QUANTIZED_TYPES, Scales
from remote_tune.graph.building import GraphBuilder, Unsupported
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import counts, shapes
from remote_tune.graph.operators.quantization import dequantize, quantize

if TYPE_CHECKING:
    from remote_tune.frontends.tflite.conversion import Conversion

ACTIVATION_NAMES = file.names_in(schema.ActivationFunctionType)
RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0, math.inf),
    "RELU_N1_TO_1": (-1, 1),
    "RELU6": (0, 6),
}
RANDOM = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
NARROW_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1)}


@dataclass(frozen=True)
class Complex:
    real: Value
    imaginary: Value

    @classmethod
    def of(cls, g: GraphBuilder, pairs: Value) -> "Complex":
        return cls(*(shapes.gather(g, pairs, g.constant(n), -1) for n in (0, 1)))

    def pairs(self, g: GraphBuilder) -> Value:
        """Join the parts in a last axis of two floats, as in a model's inputs and outputs."""
        return shapes.stack(g, [self.real, self.imaginary], -1)


@dataclass(frozen=True)
class Handle:
    """Names a variable or a hash table."""

    key: tuple[Any, ...]

    @classmethod
    def of_variable(cls, node: file.FileNode) -> "Handle":
        return cls(tuple(node.options.get(name) or b"" for name in ("container", "sharedName")))


Item = Value | Complex | Handle


class Call:
    def __init__(self, scope: "Conversion", node: file.FileNode, part: str = "") -> None:
        """With a `part`, complex inputs are read as their real or imaginary one."""
        self.scope, self.g, self.node, self._part = scope, scope.g, node, part
        self._options = dict(node.options)
        self._read_inputs: set[int] = set()
        self._read_options: set[str] = set()
        self._has_read_custom = False

    # Inputs

    def has(self, n: int) -> bool:
        return n < len(self.node.inputs) and self.node.inputs[n] != file.ABSENT

    def item(self, n: int) -> Item:
        if not self.has(n):
            raise Unsupported(f"it lacks its input {n}")
        self._read_inputs.add(n)
        item = self.scope.item(self.node.inputs[n])
        return getattr(item, self._part) if self._part and isinstance(item, Complex) else item

    def items(self) -> list[Item]:
        return [self.item(n) for n in range(len(self.node.inputs))]

    def input(self, n: int) -> Value:
        """Return an input as it is stored."""
        if not isinstance(item := self.item(n), Value):
            raise Unsupported(f"it uses the type {self.tensor(n).dtype}")
        return item

    def inputs(self) -> list[Value]:
        return [self.input(n) for n in range(len(self.node.inputs))]

    def tensor(self, n: int) -> file.FileTensor:
        return self.scope.graph.tensors[self.node.inputs[n]]

    def scales(self, n: int) -> Scales | None:
        return self.scope.scales(self.node.inputs[n]) if self.has(n) else None

    def real(self, n: int) -> Value:
        """Return an input, in float32 if it is quantised."""
        x, scales = self.input(n), self.scales(n)
        if scales is None or x.dtype not in QUANTIZED_TYPES:
            return x
        return dequantize(self.g, x, self.g.constant(scales.scale), self.g.constant(scales.zero))

    def array(self, n: int) -> Array:
        if (data := self.input(n).data) is None:
            raise NotConstant(f"it needs {self.tensor(n).name!r} to be a constant")
        return data

    def ints(self, n: int) -> list[int]:
        return [int(x) for x in self.array(n).reshape(-1)]

    def extents(self, n: int) -> list[Extent]:
        """Return integers that may follow from the sizes of tensors."""
        if None in (sizes := counts.known_extents(self.g, self.input(n))):
            raise NotConstant(f"it needs {self.tensor(n).name!r} to be a constant, or a size")
        return sizes

    def lengths(self, n: int, limit: Extent | None = None) -> list[Extent]:
        """Return sizes that the data may decide."""
        return counts.lengths(self.g, self.input(n), limit)

    def number(self, n: int) -> int:
        (number,) = self.ints(n)
        return number

    # Options

    def option(self, name: str, default: Any = 0) -> Any:
        """Return an option. Where a file has no table of them, LiteRT takes them all to be 0."""
        self._read_options.add(name)
        return default if (value := self._options.get(name)) is None else value

    def sizes(self, name: str) -> list[int]:
        return [int(x) for x in self.option(name, ())]

    def ignore(self, *names: str) -> None:
        """Mark options that cannot change the result as read."""
        self._read_options.update(names)

    def custom_bytes(self) -> bytes:
        self._has_read_custom = True
        return self.node.custom_options

    def open_custom_options(self) -> None:
        self.add_options(file.flexible(self.custom_bytes()))

    def add_options(self, options: Mapping[str, Any]) -> None:
        self._options.update(options)

    def refuse_unread(self) -> None:
        unread = [
            f"option {name}"
            for name, value in self._options.items()
            if name not in self._read_options
            and not np.array_equal(value, self.node.defaults.get(name))  # type: ignore[arg-type]
        ]
        numbers = set(range(len(self.node.inputs))) - self._read_inputs
        unread += [f"input {n}" for n in sorted(numbers) if self.has(n)]
        if self.node.custom_options and not self._has_read_custom:
            unread.append("custom options")
        if unread:
            raise Unsupported(f"with its {' and '.join(unread)}")

    # Results

    def output(self, n: int = 0) -> file.FileTensor:
        return self.scope.graph.tensors[self.node.outputs[n]]

    def output_scales(self, n: int = 0) -> Scales | None:
        is_quantized = self.output(n).dtype in QUANTIZED_TYPES
        return self.scope.scales(self.node.outputs[n]) if is_quantized else None

    def stored(self, x: Value, n: int = 0) -> Value:
        """Quantise real numbers, if that output is quantised."""
        if (scales := self.output_scales(n)) and functions.is_float(x.dtype):
            scale, zero = self.g.constant(scales.scale), self.g.constant(scales.zero)
            return quantize(self.g, x, scale, zero, "round")
        return x

    def narrowed(self, x: Value, n: int) -> Value:
        """We widen the types that NumPy lacks, so a result must be cut to the values they hold."""
        stored = file.TYPE_NAMES.get(self.output(n).table.type)
        if stored == "bfloat16":
            return self.g.map(_nearest_bfloat16, x)
        if stored in NARROW_RANGES:
            return self.g.map(lambda value: clamp(value, *NARROW_RANGES[stored]), x)
        return x

    def keep_state(self, n: int, state: Value) -> None:
        """Replace an input that the operator changes in place."""
        if self.tensor(n).is_state:
            self.scope.keep(self.node.inputs[n], state)

    def zero(self) -> Value:
        """Return 0 as the output stores it."""
        scales = self.output_scales()
        return self.g.constant(scales.zero if scales else 0, self.output().dtype)

    @property
    def activation_name(self) -> str:
        number = self.option("fusedActivationFunction")
        return ACTIVATION_NAMES.get(number, str(number))

    def activation(self) -> Callable[[Node], Expr]:
        if (name := self.activation_name) == "TANH":
            return functions.tanh
        if name not in RANGES:
            raise Unsupported(f"with the fused activation {name}")
        return lambda x: limited(x, *RANGES[name])

    def activated(self, x: Value) -> Value:
        return self.g.map(self.activation(), x)

    def saturated(self, steps: Value, whole: Callable[[Node], Expr] = lambda x: x) -> Value:
        """Add the output's zero point to integers, and clamp them to the activation's range."""
        scales = self.output_scales()
        if scales is None or scales.scale.ndim or self.activation_name not in RANGES:
            raise Unsupported("its output's scale or fused activation is not one for integers")
        limits, zero = np.iinfo(scales.zero.dtype), int(scales.zero)
        ends = np.array(RANGES[self.activation_name], "float32") / scales.scale
        low, high = np.clip(np.rint(ends) + zero, limits.min, limits.max).tolist()
        return self.g.map(
            lambda x: clamp(whole(x) + zero, low, high).astype(limits.dtype.name), steps
        )

    def rounded(self, steps: Value) -> Value:
        """Round floats, with ties to even, and saturate them. The passes need it in one formula."""
        return self.saturated(steps, lambda x: apply("rint", x))


def _nearest_bfloat16(x: Node) -> Expr:
    """Round a float32 to its upper 16 bits, with ties to even."""
    bits = make("bitcast", "uint32", 1, (x,))
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return select(functions.equal(x, x), make("bitcast", "float32", 1, (rounded,)), x)


def limited(x: Node, low: float, high: float) -> Expr:
    raised = x if low == -math.inf else functions.maximum(x, low)
    return raised if high == math.inf else functions.minimum(raised, high)


Converter = Callable[[Call], Item | Sequence[Item]]

CONVERTERS: dict[str, Converter] = {}
MOVERS: set[str] = set()  # those that only move elements, and so can move complex ones


def converts(*names: str, moves: bool = False) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        MOVERS.update(names if moves else ())
        return converter

    return register
