"""The number types of a sum of products."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Numerics:
    stored: str  # in memory
    multiplied: str
    summed: str

    @classmethod
    def plain(cls, dtype: str) -> "Numerics":
        return cls(dtype, dtype, dtype)
