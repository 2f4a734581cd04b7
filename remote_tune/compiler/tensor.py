"""A buffer, or part of one, as a kernel sees it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from remote_tune.expressions.formulas import Shape, dense_strides


@dataclass(frozen=True)
class Tensor:
    name: str  # its buffer's
    hint: str  # its name in source code
    dtype: str
    capacity: int  # elements in the whole buffer
    shape: Shape
    strides: Shape
    offset: int = 0  # every load and store adds it

    @classmethod
    def dense(cls, name: str, hint: str, dtype: str, shape: Sequence[int]) -> "Tensor":
        return cls(name, hint, dtype, math.prod(shape), tuple(shape), dense_strides(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent == 1 or stride == wanted for extent, stride, wanted in steps)

    def viewed(
        self, shape: Sequence[int], strides: Sequence[int] = (), offset: int = 0
    ) -> "Tensor":
        """The same memory. With no strides, this tensor must be dense."""
        steps = tuple(strides) or dense_strides(shape)
        return dataclasses.replace(
            self, shape=tuple(shape), strides=steps, offset=self.offset + offset
        )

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
