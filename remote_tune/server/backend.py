"""What the worker needs of a kind of device."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from remote_tune.program.program import Program
from remote_tune.program.trial import NOT_LAUNCHED, LaunchReport, Measurement, Outcome, Trial

GUARD_BYTES = 4096  # on each side of a buffer; also a multiple of every device's alignment
MAX_MESSAGE_LENGTH = 8000

# The worker announces each step, and the server gives each its own time limit.
BUILDING, RUNNING = "building", "running"
Announce = Callable[[str], None]

Bytes = NDArray[np.uint8]


class ProgramFailure(Exception):
    def __init__(self, outcome: Outcome, message: str, refused_group: int = 0) -> None:
        super().__init__(message)
        self.measurement = Measurement(
            outcome, message[:MAX_MESSAGE_LENGTH], refused_group=refused_group
        )


class NotLaunched(ProgramFailure):
    def __init__(self, outcome: Outcome, reason: str, refused_group: int = 0) -> None:
        super().__init__(outcome, NOT_LAUNCHED + reason, refused_group)
        self.measurement = dataclasses.replace(self.measurement, not_launched=True)


class Memory(Protocol):
    def mapped(self) -> AbstractContextManager[Bytes]:
        """The buffer with its guards, to read or change."""


class Executable(Protocol):
    """A Program bound to its memory. Methods raise ProgramFailure."""

    def first_run(self) -> float:
        """Run the setup launches, then the rest. Returns the milliseconds that the rest took."""

    def sample(self) -> float:
        """Milliseconds for one run."""

    def reports(self, timed: bool) -> tuple[LaunchReport, ...]: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def allocate(self, nbytes: int) -> Memory: ...

    def load(
        self, program: Program, memory: Mapping[str, Memory], trial: Trial, announce: Announce
    ) -> Executable: ...
