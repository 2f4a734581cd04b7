"""The arithmetic of work-groups: shrinking one to a limit, and cutting a launch into slices."""

import math
from collections.abc import Iterator, Sequence

Size = tuple[int, ...]

SLOWEST_OPERATIONS_PER_S = 0.3e9  # half of an unscheduled convolution's published rate on a T860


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


def group_count(global_size: Size, local: Size) -> int:
    return math.prod(global_size) // math.prod(local)


def slice_at(global_size: Size, local: Size, first: int, most: int) -> tuple[Size, Size]:
    """Offset and size of the largest box of at most `most` groups from group number `first`."""
    offset, size = [], []
    growing = True
    for extent, side in zip(global_size, local, strict=True):
        groups = extent // side
        first, position = divmod(first, groups)
        taken = min(groups - position, most) if growing else 1
        growing = growing and taken == groups
        most //= groups
        offset.append(position * side)
        size.append(taken * side)
    return tuple(offset), tuple(size)


def slices(global_size: Size, local: Size, most: int) -> Iterator[tuple[Size, Size]]:
    """Boxes of at most `most` groups that cover the launch exactly once."""
    first = 0
    while first < group_count(global_size, local):
        offset, size = slice_at(global_size, local, first, most)
        first += group_count(size, local)
        yield offset, size
