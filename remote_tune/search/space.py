"""A space of configurations, built knob by knob and cut down by named bounds."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Config = dict[str, int]
Column = NDArray[Any]
Formula = Callable[..., Any]

MAX_ROWS = 400_000  # past this, a space is a fixed random sample of itself


@dataclass
class Bound:
    name: str
    reason: str
    removed: float


class Space:
    """A table with one row for each configuration that is left.

    A formula is a function whose parameters are named for knobs or features. It is given
    whole NumPy columns. Add each bound as soon as its knobs exist, to keep the table small.
    """

    def __init__(self) -> None:
        self.knobs: dict[str, tuple[int, ...]] = {}
        self.bounds: list[Bound] = []
        self.columns: dict[str, Column] = {}
        self.unbounded_size = 1
        self._rows = 1
        self._weight = 1.0  # configurations that one row stands for

    def __len__(self) -> int:
        return self._rows

    @property
    def size(self) -> int:
        """Larger than the table, and an estimate, if the space is sampled."""
        return round(self._rows * self._weight)

    def knob(self, name: str, values: Iterable[int]) -> None:
        choices = self.knobs[name] = tuple(sorted({int(value) for value in values}))
        count = self._rows * len(choices)
        if count > MAX_ROWS:
            picks = np.sort(np.random.default_rng(0).choice(count, MAX_ROWS, replace=False))
            self._weight *= count / MAX_ROWS
        else:
            picks = np.arange(count)
        self._select(picks // len(choices))
        self.columns[name] = np.array(choices, np.int64)[picks % len(choices)]
        self.unbounded_size *= len(choices)
        for bound in self.bounds:
            bound.removed *= len(choices)

    def bound(self, name: str, reason: str, keep: Formula) -> None:
        self.keep(name, reason, self.evaluate(keep))

    def keep(self, name: str, reason: str, rows: Column) -> None:
        """A bound given as one truth value for each row."""
        kept = np.flatnonzero(rows)
        self.bounds.append(Bound(name, reason, (self._rows - len(kept)) * self._weight))
        self._select(kept)

    def feature(self, name: str, formula: Formula) -> None:
        """A derived column, for later formulas and for the cost model.

        The feature `prior` is special: a guess at relative speed, which picks the default
        and the first trials.
        """
        self.columns[name] = self.evaluate(formula)

    def evaluate(self, formula: Formula) -> Column:
        columns = [self.columns[name] for name in inspect.signature(formula).parameters]
        return np.broadcast_to(formula(*columns), self._rows)

    def config(self, row: int) -> Config:
        return {name: int(self.columns[name][row]) for name in self.knobs}

    def find(self, config: Mapping[str, int]) -> int | None:
        """The row of a configuration, if it is in the table."""
        if config.keys() != self.knobs.keys():
            return None
        rows = np.arange(self._rows)
        for name, value in config.items():
            rows = rows[self.columns[name][rows] == value]
        return int(rows[0]) if len(rows) else None

    def _select(self, rows: Column) -> None:
        self.columns = {name: column[rows] for name, column in self.columns.items()}
        self._rows = len(rows)
