"""What two passes over the samples tell of a tensor. No value is kept."""

import numpy as np

from remote_tune.workloads.base import Array

BINS, LEVELS = 1024, 255
SHARES = np.linspace(1, 0.2, 41)  # of each end of a range, that are tried
CLIPPING = 2  # a clipped value's weight: its error is all one way, and the samples are few
WEIGHT_STEPS = 127
MOST_STRETCH = 256  # of a channel that the samples hardly reach


class Statistics:
    """With `is_evened`, the range is for the tensor times its `factors`."""

    def __init__(self, channel_axis: int, is_evened: bool = False) -> None:
        self._axis, self.is_evened = channel_axis, is_evened
        self._lows = self._highs = self._sums = np.zeros(())
        self._counts, self._rows = np.zeros(BINS), 0

    def widen(self, x: Array) -> None:
        """The first pass."""
        others = tuple(np.delete(np.arange(x.ndim), self._axis)) if x.ndim else ()
        self._lows = np.minimum(self._lows, x.min(others, initial=0))
        self._highs = np.maximum(self._highs, x.max(others, initial=0))
        self._sums = self._sums + x.sum(others, float)
        self._rows += x.size // max(self._sums.size, 1)

    def count(self, x: Array) -> None:
        """The second pass. Zero is always exact."""
        low, high = self._ends
        if self.is_evened:
            x = np.moveaxis(x, self._axis, -1) * self.factors
        if high > low:
            bins = np.clip((x[x != 0] - low) * (BINS / (high - low)), 0, BINS - 1)
            self._counts += np.bincount(np.nan_to_num(bins).astype(np.int16), minlength=BINS)

    @property
    def factors(self) -> Array:
        """What gives each channel the whole range, if the tensor is evened."""
        peaks = np.maximum(-self._lows, self._highs)
        if not self.is_evened or not 0 < peaks.max() < np.inf:
            return np.ones(peaks.shape, np.float32)
        return (peaks.max() / np.maximum(peaks, peaks.max() / MOST_STRETCH)).astype(np.float32)

    @property
    def _ends(self) -> tuple[float, float]:
        ends = (self._lows * self.factors).min(), (self._highs * self.factors).max()
        low, high = np.nan_to_num(ends, posinf=0, neginf=0)
        return float(low), float(high)

    @property
    def range(self) -> tuple[float, float]:
        """The ends, cut where what is clipped costs as much as the finer steps save."""
        (low, high), counts = self._ends, self._counts
        centres = low + (np.arange(BINS) + 0.5) * (high - low) / BINS
        lows, highs = low * SHARES[:, None], high * SHARES[:, None]
        below, above = (np.maximum(x, 0) ** 2 @ counts for x in (lows - centres, centres - highs))
        rounding = counts.sum() * ((highs.T - lows) / LEVELS) ** 2 / 12
        costs = rounding + CLIPPING * (below[:, None] + above)
        first, last = np.unravel_index(costs.argmin(), costs.shape)
        return float(lows[first, 0]), float(highs[last, 0])

    def drift(self, weights: Array) -> Array:
        """What rounding a product's weights adds to each of its channels, on average.

        The weights are [outputs, inputs of a group, taps]. Taking this off the bias removes a
        third of ResNet-18's error.
        """
        steps = np.abs(weights).max((1, 2), keepdims=True) / WEIGHT_STEPS
        errors = (np.rint(weights / np.where(steps > 0, steps, 1)) * steps - weights).sum(2)
        means = np.nan_to_num(self._sums / max(self._rows, 1) * self.factors, posinf=0, neginf=0)
        groups = means.reshape(-1, weights.shape[1])
        return (errors * np.repeat(groups, len(weights) // len(groups), 0)).sum(1)
