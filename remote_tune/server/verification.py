"""Filling buffers before a run, and judging them after it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from remote_tune.program.program import Buffer, Role
from remote_tune.program.trial import Check, Outcome
from remote_tune.server.backend import GUARD_BYTES, Bytes, ProgramFailure

POISON = 0xFF  # a NaN in every floating-point type
STEP = 1 << 16  # elements compared at once, to stay in cache and spare a small board's memory


def contents(guarded: Bytes) -> Bytes:
    return guarded[GUARD_BYTES:-GUARD_BYTES]


def guard_value(index: int) -> int:
    # Each buffer has its own, or a kernel that overran while copying would go unnoticed.
    return 0x41 + index % 32


def read_blob(path: Path, buffer: Buffer) -> Bytes:
    data = np.memmap(path, np.uint8, "r")
    if data.size != buffer.nbytes:
        raise ValueError(f"{buffer.name} needs {buffer.nbytes} bytes and was given {data.size}")
    return np.asarray(data)


def fill(guarded: Bytes, index: int, given: Bytes | None) -> None:
    guarded[:GUARD_BYTES] = guarded[-GUARD_BYTES:] = guard_value(index)
    contents(guarded)[:] = POISON if given is None else given


def check_untouched(guarded: Bytes, index: int, buffer: Buffer, given: Bytes | None) -> None:
    for side, guard in (("before", guarded[:GUARD_BYTES]), ("past", guarded[-GUARD_BYTES:])):
        if (guard != guard_value(index)).any():
            raise ProgramFailure(Outcome.WRONG_RESULT, f"wrote out of bounds, {side} {buffer.name}")
    if given is not None and buffer.role is not Role.INOUT:
        now, step = contents(guarded), 16 * STEP
        for at in range(0, given.size, step):
            if not np.array_equal(now[at : at + step], given[at : at + step]):
                raise ProgramFailure(Outcome.WRONG_RESULT, f"changed its input {buffer.name}")


def check_values(actual: Bytes, expected: Bytes, buffer: Buffer, check: Check) -> None:
    got, wanted = actual.view(buffer.dtype), expected.view(buffer.dtype)
    count, first = 0, 0
    for at in range(0, got.size, STEP):
        wrong = _wrong(got[at : at + STEP], wanted[at : at + STEP], check)
        if wrong.any():
            first = first if count else at + int(wrong.argmax())
            count += int(wrong.sum())
    if count == 0:
        return
    if (actual == POISON).all():
        raise ProgramFailure(Outcome.WRONG_RESULT, f"wrote nothing to {buffer.name}")
    place = [int(i) for i in np.unravel_index(first, buffer.shape)]
    raise ProgramFailure(
        Outcome.WRONG_RESULT,
        f"{count} of {got.size} values are wrong: "
        f"{buffer.name}{place} is {got[first]!s}, not {wanted[first]!s}",
    )


def _wrong(
    got: NDArray[np.generic], wanted: NDArray[np.generic], check: Check
) -> NDArray[np.bool_]:
    if got.dtype.kind != "f":
        return got != wanted
    wide = np.promote_types(got.dtype, np.float32)
    left, right = got.astype(wide, copy=False), wanted.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        close = np.abs(left - right) <= check.atol + check.rtol * np.abs(right)
    return ~close & np.isfinite(right)
