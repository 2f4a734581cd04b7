"""How far our tensor may lie from the runtime's, and in words how it does not."""

import math
from dataclasses import dataclass

import numpy as np

from remote_tune.workloads.base import Array, shape_text

MASK = 1e30  # a larger value stands for infinity, and says nothing of the others' size


@dataclass(frozen=True)
class Allowance:
    """Floats are measured against the largest right value, and whole numbers in steps."""

    relative: float
    floor: float = 0.0  # for floats that are all near zero
    steps: int = 0  # for 8 and 16 bits; wider numbers are sums or indices, and exact
    share: float = 0.0  # of the whole numbers, how many may differ at all
    outliers: float = 0.0  # the share of values that may break the limits


def largest(values: Array) -> float:
    sizes = np.abs(values.astype(np.float64, copy=False))
    return float(sizes.max(initial=0, where=sizes < MASK))


def _gaps(ours: Array, theirs: Array) -> Array:
    """A NaN or an infinity is either matched, or infinitely far."""
    same = (ours == theirs) | ((ours != ours) & (theirs != theirs))
    with np.errstate(all="ignore"):
        gaps = np.abs(ours.astype(np.float64) - theirs)
    if ours.dtype.kind != "f":  # float64 cannot tell large whole numbers apart
        return np.where(same, 0, np.maximum(gaps, 1))
    same |= (np.abs(theirs, dtype=np.float64) >= MASK) & (gaps < 1e-5 * np.abs(theirs))
    return np.where(same, 0, np.where(np.isnan(gaps), math.inf, gaps))


def error(ours: Array, theirs: Array) -> float:
    """The largest gap, as a share of the largest right value."""
    return float(_gaps(ours, theirs).max(initial=0)) / (largest(theirs) or 1)


def difference(ours: Array, theirs: Array, allowance: Allowance) -> str:
    """Words that follow the tensor's name, or "" if the two agree."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        forms = (f"{x.dtype} {shape_text(x.shape) or 'scalar'}" for x in (ours, theirs))
        return "is {}, and should be {}".format(*forms)
    gaps, is_float = _gaps(ours, theirs), ours.dtype.kind == "f"
    steps = allowance.steps if ours.dtype.kind in "iu" and ours.itemsize <= 2 else 0
    limit = allowance.relative * largest(theirs) + allowance.floor if is_float else steps
    if (count := np.count_nonzero(gaps > limit)) > allowance.outliers * gaps.size:
        worst = np.unravel_index(gaps.argmax(), gaps.shape)
        return (
            f"is wrong in {count:,} of {gaps.size:,} values: at {list(map(int, worst))} "
            f"it is {ours[worst].item():.7g}, and should be {theirs[worst].item():.7g}"
        )
    return "" if is_float or not gaps.any() else _lean(ours, theirs, allowance)


def _lean(ours: Array, theirs: Array, allowance: Allowance) -> str:
    """Rounding moves few values, or moves them both ways. A wrong zero point or scale does not."""
    is_clamped = (ours == theirs) & ((theirs == theirs.min()) | (theirs == theirs.max()))
    moves = (ours.astype(np.float64) - theirs)[~is_clamped]
    chance = math.sqrt(moves.size)
    if (count := np.count_nonzero(moves)) > allowance.share * moves.size + chance:
        return f"is a step off in {count:,} of {ours.size:,} values, more than rounding explains"
    if abs(np.sign(moves).sum()) > moves.size / 2 + chance:
        return f"is off by {moves.mean():+.2f} steps on average, more than rounding explains"
    return ""
