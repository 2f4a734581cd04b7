"""Shrinking a work-group to a limit, as the runtime will. `runtime/c/geometry.c` does the same."""

import math
from collections.abc import Sequence

Size = tuple[int, ...]


def fits(local: Sequence[int], limit: int, item_limits: Sequence[int]) -> bool:
    return math.prod(local) <= limit and all(map(int.__le__, local, item_limits))


def shrink(local: Sequence[int], limit: int, item_limits: Sequence[int]) -> Size:
    """A local size within the limits. Each side divides the old one, and so the global size."""
    sides = list(local)
    while not fits(sides, limit, item_limits):
        too_long = [axis for axis, side in enumerate(sides) if side > item_limits[axis]]
        axis = too_long[0] if too_long else sides.index(max(sides))
        sides[axis] //= next(p for p in range(2, sides[axis] + 1) if sides[axis] % p == 0)
    return tuple(sides)
