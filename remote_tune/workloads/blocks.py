"""A matrix product whose weights are quantised in blocks along the sum, and stay packed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Role
from remote_tune.workloads.base import (
    ACTIVATIONS,
    Array,
    Expected,
    Operator,
    Shape,
    largest,
    shape_text,
)
from remote_tune.workloads.matmul import MAX_AXES

BITS, BLOCKS = (4, 8), (16, 32, 64, 128, 256)
PANEL = 16  # columns. A word of each makes one cache line
ACTIVATION_STEPS = 127


@dataclass(frozen=True)
class BlockFormat:
    """A weight is (integer - zero point) * scale, with one pair for each block of a column.

    The integers are unsigned, and lie in 32-bit words, lowest bits first. Words, scales and zero
    points are each [panel][step along the sum][column of the panel], on every device.
    """

    bits: int = 4
    block: int = 32
    zero_points: str = ""  # their type. With none, each is the middle of the range
    scale_dtype: str = "float32"

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    def blocks(self, depth: int) -> int:
        return -(-depth // self.block)

    def buffers(self, depth: int, columns: int) -> tuple[Buffer, ...]:
        panels, blocks = -(-columns // PANEL), self.blocks(depth)
        steps = {"b": blocks * self.block // self.per_word, "scales": blocks, "zeros": blocks}
        dtypes = {"b": "int32", "scales": self.scale_dtype, "zeros": self.zero_points}
        return tuple(
            Buffer(name, dtype, (panels, steps[name], PANEL), Role.CONSTANT)
            for name, dtype in dtypes.items()
            if dtype
        )

    @staticmethod
    def packed(columns: Array) -> Array:
        """Put words, scales or zero points in panels. They come as [column][step]."""
        if extra := -len(columns) % PANEL:
            columns = np.pad(columns, [(0, extra), (0, 0)])
        return np.ascontiguousarray(columns.reshape(-1, PANEL, columns.shape[1]).swapaxes(1, 2))


@dataclass(frozen=True)
class BlockMatmul(Operator):
    a: Shape
    b: Shape  # the depth and the columns that the weights stand for
    format: BlockFormat
    # With int8, each block of a row is first rounded to 127 steps of its largest size.
    activations: str = "float32"

    def __post_init__(self) -> None:
        if not 1 < len(self.a) <= MAX_AXES or len(self.b) != 2 or min(*self.a, *self.b) < 1:
            raise UsageError(f"with bits, a needs 2 to {MAX_AXES} sizes above 0, and b needs 2")
        if self.a[-1] != self.b[0]:
            raise UsageError(f"a has {self.a[-1]} columns but b has {self.b[0]} rows")
        if self.format.bits not in BITS or self.format.block not in BLOCKS:
            raise UsageError(f"bits is one of {BITS}, and block of {BLOCKS}")
        if self.dtype != "float32":
            raise UsageError("with bits, dtype is float32: for int8 sums, say activations=int8")
        self._check_sizes()

    def __str__(self) -> str:
        it = self.format
        start = (
            f"matmul a={shape_text(self.a)} b={shape_text(self.b)} bits={it.bits} block={it.block}"
        )
        return self._text(
            start,
            zero_points=(it.zero_points, ""),
            scale_dtype=(it.scale_dtype, "float32"),
            activations=(self.activations, "float32"),
        )

    def resized(self, shapes: Mapping[str, Shape]) -> "BlockMatmul":
        return replace(self, a=shapes["a"])

    @property
    def operands(self) -> tuple[Buffer, Buffer]:
        return Buffer("a", self.dtype, self.a, Role.INPUT), self.format.buffers(*self.b)[0]

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        a, b, *others = super().tensors
        return a, b, *self.format.buffers(*self.b)[1:], *others

    @property
    def rows(self) -> int:
        return math.prod(self.a[:-1])

    @property
    def output_shape(self) -> Shape:
        return (*self.a[:-1], self.b[1])

    @property
    def bias_shape(self) -> Shape:
        return self.b[1:]

    @property
    def depth(self) -> int:
        return self.b[0]

    def products(self, left: Array, right: Array) -> Array:
        return np.asarray(left.astype(np.float64) @ right)

    def sample_inputs(self) -> dict[str, Array]:
        rng, inputs = np.random.default_rng(0), super(Operator, self).sample_inputs()
        inputs["b"] = rng.integers(-(1 << 31), 1 << 31, inputs["b"].shape, np.int32)
        inputs["scales"] *= 2.0 ** round(math.log2(16 / self.format.middle / math.sqrt(self.depth)))
        if "zeros" in inputs:
            zeros = rng.uniform(0, 2 * self.format.middle, inputs["zeros"].shape)
            inputs["zeros"] = zeros.astype(self.format.zero_points)
        return inputs

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Expected]:
        """The float64 product, of the rounded activations where the workload rounds them."""
        with np.errstate(all="ignore"):
            left = self._rounded(inputs["a"]) if self.activations == "int8" else inputs["a"]
            panels = range(len(inputs["b"]))
            parts = [self.products(left, self._weights(inputs, n)) for n in panels]
            total = np.concatenate(parts, -1)[..., : self.b[1]]
            scale = max(
                largest(total), largest(left) * largest(inputs["scales"]) * self.format.middle
            )
            for name in (x for x in ("bias", "residual") if x in inputs):
                total, scale = total + inputs[name], max(scale, largest(inputs[name]))
            values = total.clip(*ACTIVATIONS[self.activation] or (-math.inf, math.inf))
        epsilon = float(np.finfo(np.float32).eps)
        atol = 4 * epsilon * math.sqrt(self.depth) * scale
        return {"output": Expected(values.astype(np.float32), atol, 4 * epsilon)}

    def _weights(self, inputs: Mapping[str, Array], panel: int) -> Array:
        it = self.format
        shifts = np.arange(0, 32, it.bits)[:, None]
        integers = inputs["b"][panel][:, None] >> shifts & 2 * it.middle - 1
        zeros = inputs["zeros"][panel][:, None].astype(float) if it.zero_points else it.middle
        scales = inputs["scales"][panel][:, None].astype(float)
        real = (integers.reshape(-1, it.block, PANEL) - zeros) * scales
        return real.reshape(-1, PANEL)[: self.depth]

    def _rounded(self, a: Array) -> Array:
        """As ONNX Runtime rounds for MatMulNBits: a float32 product, with ties to even."""
        rows = np.pad(a.reshape(-1, self.depth), [(0, 0), (0, -self.depth % self.format.block)])
        blocks = rows.reshape(len(rows), -1, self.format.block)
        peaks = np.abs(blocks).max(-1, keepdims=True)
        steps = np.rint(blocks * np.where(peaks > 0, np.float32(ACTIVATION_STEPS) / peaks, 0))
        real = steps * peaks.astype(float) / ACTIVATION_STEPS
        return real.reshape(len(rows), -1)[:, : self.depth].reshape(a.shape)
