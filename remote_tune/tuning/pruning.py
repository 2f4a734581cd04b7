"""What one trial shows of a driver's limits, and which other candidates that rules out."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from remote_tune.program.program import Program
from remote_tune.program.trial import Measurement, Outcome
from remote_tune.records.entries import Record
from remote_tune.schedules.candidates import Candidates

MAX_HANGS = 2  # of one kernel, before its other work-group sizes are given up


def group_limit(program: Program | None, measurement: Measurement, legal: int) -> int:
    """The work-group size that the driver turned out to allow, if that narrows the space."""
    if measurement.refused_group:
        return max(1, measurement.refused_group - 1)
    launches = program.launches if program else ()
    pairs = zip(launches, measurement.launches, strict=False)
    # Among several kernels, the searched one shows only by being held below its size.
    held = [
        ran.limit
        for launch, ran in pairs
        if 0 < ran.limit < (legal if len(launches) == 1 else math.prod(launch.local_size))
    ]
    return min(held, default=0)


def ruled_out(
    candidates: Candidates, done: Mapping[int, Record], row: int
) -> Iterator[NDArray[np.bool_]]:
    """Yield masks of the rows that are not worth trying, after this one's trial."""
    record = done[row]
    if record.group_limit:
        too_large = candidates.column("group") > record.group_limit
        yield too_large & candidates.as_heavy(row)
    # No work-group size mends a compile error, and each hang costs the whole time limit.
    if (outcome := record.measurement.outcome) in (Outcome.COMPILE_ERROR, Outcome.TIMEOUT):
        same = candidates.same_kernel(row)
        seen = Counter(r.measurement.outcome for n, r in done.items() if same[n])
        enough = MAX_HANGS if outcome is Outcome.TIMEOUT else 1
        # A watchdog's refusal is quick, and a smaller group may pass.
        refused = record.measurement.not_launched
        if seen[outcome] >= enough and not (seen[Outcome.OK] or refused):
            yield same
