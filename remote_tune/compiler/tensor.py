"""What a schedule needs to know of the compiler without importing TVM."""

from dataclasses import dataclass
from typing import Any

Expr = Any  # a TIR expression, or a Python int or bool where the value is already known


@dataclass(frozen=True)
class Tensor:
    """A buffer as a kernel sees it: flat."""

    name: str
    hint: str  # its name in source code
    dtype: str
    size: int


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
