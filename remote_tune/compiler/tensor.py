"""A buffer, or part of one, as a kernel sees it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from remote_tune.expressions.formulas import Shape, dense_strides
from remote_tune.expressions.nodes import Expr

TEXEL = 4  # elements
WORD = 4  # bytes


@dataclass(frozen=True)
class Tensor:
    name: str  # its buffer's
    hint: str  # its name in source code
    dtype: str
    capacity: int  # elements in the whole buffer
    shape: Shape
    strides: Shape
    offset: Expr = 0  # every load and store adds it. Only a band's is not known until a run
    image_row: int = 0  # if it is an OpenCL image, the elements in each row of that
    alias_of: str = ""  # its buffer's name, if it shows that buffer as another type
    counts: tuple[Expr, ...] = ()  # where along each axis a kernel may stop, if not at its end
    stays_narrow: bool = False  # whether these weights keep their type when they are packed

    @classmethod
    def dense(cls, name: str, hint: str, dtype: str, shape: Sequence[int]) -> "Tensor":
        return cls(name, hint, dtype, math.prod(shape), tuple(shape), dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def extents(self) -> tuple[Expr, ...]:
        return self.counts or self.shape

    def counted(self, counts: Sequence[Expr]) -> "Tensor":
        return dataclasses.replace(self, counts=() if (*counts,) == self.shape else (*counts,))

    def permuted(self, order: Sequence[int]) -> "Tensor":
        shape, strides, counts = (
            [x[n] for n in order] for x in (self.shape, self.strides, self.extents)
        )
        return self.viewed(shape, strides).counted(counts)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in steps)

    def viewed(
        self, shape: Sequence[int], strides: Sequence[int] = (), offset: Expr = 0
    ) -> "Tensor":
        """The same memory. With no strides, this tensor must be dense."""
        steps = tuple(strides) or dense_strides(shape)
        return dataclasses.replace(
            self, shape=tuple(shape), strides=steps, offset=self.offset + offset, counts=()
        )

    @property
    def has_words(self) -> bool:
        """Whether the bytes along its last axis make whole, aligned words."""
        outer = (s for s, n in zip(self.strides[:-1], self.shape, strict=False) if n > 1)
        return self.strides[-1] == 1 and math.gcd(self.offset, self.shape[-1], *outer) % WORD == 0

    def as_words(self) -> "Tensor":
        shape = (*self.shape[:-1], self.shape[-1] // WORD)
        strides = (*(stride // WORD for stride in self.strides[:-1]), 1)
        name, capacity, offset = f"{self.name} words", self.capacity // WORD, self.offset // WORD
        return Tensor(name, self.hint, "int32", capacity, shape, strides, offset, 0, self.name)

    def named(self, hint: str) -> "Tensor":
        return dataclasses.replace(self, hint=hint)


def pieces(count: int, most: int) -> list[tuple[int, int]]:
    """Cut a run into (start, length) pieces whose lengths are powers of two up to `most`."""
    result: list[tuple[int, int]] = []
    start = 0
    while start < count:
        length = floor_power_of_two(min(count - start, most))
        result.append((start, length))
        start += length
    return result


def floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)
