"""What a Procedure computes. Its tensors are dense, and `schedules/procedures/` has its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remote_tune.expressions.formulas import Formula
from remote_tune.images.preprocessing import ImageInput

COLUMNS = 64  # of a recurrence's matrix, that are stored together


@dataclass(frozen=True)
class Scatter:
    """Data, places and updates of [groups, count, width] give the updated data.

    No two groups share a place, and -1 is no place.
    """

    combine: str  # set, or the op that joins an update to what is there


@dataclass(frozen=True)
class Cumulative:
    """Running sums or products along the middle of three axes."""

    kind: str


@dataclass(frozen=True)
class Compaction:
    """A row of truth values gives the indices of the true ones, in order, and their count."""


@dataclass(frozen=True)
class Sort:
    """[rows, size] gives the indices of each row's first few elements, in a stable order."""

    largest: bool


@dataclass(frozen=True)
class Suppression:
    """Boxes, scores, an overlap and a least score give the boxes that are taken, and scores."""

    inclusive: bool
    sigma: float


@dataclass(frozen=True, eq=False)
class Recurrence:
    """First states, sequences and other tensors give each state before and after every step."""

    sources: tuple[Any, ...]  # what the formulas read each input as
    kept: Mapping[Any, Formula]  # parts of a step that are stored, in order
    results: tuple[Formula, ...]  # the states after a step


@dataclass(frozen=True)
class FrameConversion:
    """A camera's frame gives the part of an input that it covers, in float32."""

    target: ImageInput


@dataclass(frozen=True)
class Append:
    """New elements and their first place give a state's next value, in the state's own memory."""

    axis: int


Algorithm = (
    Append | FrameConversion | Scatter | Cumulative | Compaction | Sort | Suppression | Recurrence
)
