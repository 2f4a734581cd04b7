"""Programs timed in turns, in heats, until it is clear which is the fastest and by how much.

Each heat is a trial of its own, with its buffers and code in other places. One trial alone would
repeat the same luck in every run.
"""

import statistics
from collections.abc import Sequence

from remote_tune.program.trial import Measurement, Timing
from remote_tune.records.speedup import Speedup, by_block, compare

FEWEST_HEATS, CALM_HEATS, MOST_HEATS = 3, 6, 60
HEAT_MS = 100.0
MOST_ROUNDS = 24
SHORTEST_TURN_MS = 1.0  # a short kernel is repeated within a sample
CLOSE_ENOUGH = 1.04  # an interval's top over its bottom


class Contest:
    """The first entrant is the baseline. `expected_ms` has a guess at each one's time."""

    def __init__(self, expected_ms: Sequence[float]) -> None:
        self.heats: list[Sequence[Measurement]] = []
        self._expected_ms, self._disturbed = expected_ms, 0

    def timing(self) -> Timing:
        """For the next heat."""
        round_ms = sum(max(2 * ms, SHORTEST_TURN_MS) for ms in self._expected_ms)
        rounds = min(max(round(HEAT_MS / round_ms), 1 + 2 * (round_ms < 10 * HEAT_MS)), MOST_ROUNDS)
        return Timing(min_samples=rounds, max_samples=rounds)

    def add(self, measurements: Sequence[Measurement], disturbed: bool) -> None:
        """All of them have samples."""
        self.heats.append(measurements)
        self._disturbed += disturbed

    @property
    def disturbed(self) -> bool:
        return 2 * self._disturbed >= len(self.heats) > 0

    def is_over(self, has_time: bool) -> bool:
        """A disturbed board is given more heats, for as long as there is time."""
        heats = len(self.heats)
        if heats < FEWEST_HEATS:
            return not has_time and len(self._samples(0)) >= FEWEST_HEATS
        if not has_time or heats >= (MOST_HEATS if self.disturbed else CALM_HEATS):
            return True
        challenger = max(self._entrants[1:], key=lambda n: self.speedup(n).value, default=0)
        found = self.speedup(challenger)
        return (
            found.high < CLOSE_ENOUGH * found.low or found.high < 1 or found.low > CLOSE_ENOUGH**4
        )

    def speedup(self, entrant: int, over: int = 0) -> Speedup:
        if entrant == over:
            return Speedup(disturbed=self.disturbed)
        rivals = len(self._entrants) - 1
        return compare(self._samples(over), self._samples(entrant), self.disturbed, rivals)

    def samples_ms(self, entrant: int) -> tuple[float, ...]:
        return self.kept(self._samples(entrant))

    def kept(self, samples: Sequence[float]) -> tuple[float, ...]:
        """Those that count: on a disturbed board, the fastest of each stretch."""
        return tuple(by_block(samples, True) if self.disturbed else samples)

    def latency_ms(self, entrant: int) -> float:
        return statistics.median(self.samples_ms(entrant))

    @property
    def winner(self) -> int:
        """The baseline, unless another is faster by both measures."""
        ahead = (n for n in self._entrants if not n or self.latency_ms(n) < self.latency_ms(0))
        return max(ahead, key=lambda n: self.speedup(n).value)

    @property
    def _entrants(self) -> range:
        return range(len(self._expected_ms))

    def _samples(self, entrant: int) -> list[float]:
        return [ms for heat in self.heats for ms in heat[entrant].samples_ms]
