"""Kernels for the work that goes step by step. A new algorithm is a file, and an entry here."""

from collections.abc import Callable, Sequence

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.graph import procedures
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.procedures import (
    append,
    compaction,
    cumulative,
    frames,
    recurrence,
    scatter,
    sort,
    suppression,
)

# Each takes a builder, limits, its algorithm, and the inputs and then the outputs.
EMITTERS: dict[type, Callable[..., None]] = {
    procedures.Append: append.emit,
    procedures.Compaction: compaction.emit,
    procedures.Cumulative: cumulative.emit,
    procedures.FrameConversion: frames.emit,
    procedures.Recurrence: recurrence.emit,
    procedures.Scatter: scatter.emit,
    procedures.Sort: sort.emit,
    procedures.Suppression: suppression.emit,
}


def emit(
    builder: ProgramBuilder,
    limits: Limits,
    algorithm: procedures.Algorithm,
    given: Sequence[Tensor],
    made: Sequence[Tensor],
) -> None:
    EMITTERS[type(algorithm)](builder, limits, algorithm, *given, *made)
