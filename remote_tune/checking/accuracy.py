"""How far a model's outputs lie from the float model's, over many samples."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from remote_tune.cards import Rows, counted
from remote_tune.checking.allowances import MASK, gaps_between
from remote_tune.checking.reference import Arrays
from remote_tune.workloads.base import Array

PARTS_SHOWN = 6

# For each output that the graph concatenates: its parts' names, and the part of each element.
Parts = Mapping[str, tuple[tuple[str, ...], Array]]


def percent(share: float) -> str:
    return f"{100 * share:.{2 if share < 0.01 else 3}g}%" if share < 9.99 else "over 1000%"


@dataclass(frozen=True)
class Accuracy:
    """Each error is the root of a part's squared gaps over its squared right values."""

    samples: int
    errors: dict[str, float]  # of each output, or each of its parts
    same_class: float | None = None  # for a classifier, the share of samples
    spreads: dict[str, float] = field(default_factory=dict, repr=False)  # standard errors
    scores: tuple[float, float] | None = None  # by the user's metric: the float model's, and this

    @property
    def error(self) -> float:
        """The largest; or with a metric, the share of its score that was lost."""
        if self.scores is None:
            return max(self.errors.values(), default=0.0)
        lost = (self.scores[0] - self.scores[1]) / abs(self.scores[0])
        return max(lost, 0.0) if math.isfinite(lost) else math.inf

    def to_json(self) -> dict[str, Any]:
        def figure(share: float) -> float | None:
            return float(f"{share:.4g}") if math.isfinite(share) else None

        return {
            "samples": self.samples,
            "error": figure(self.error),
            "errors": {name: figure(x) for name, x in self.errors.items()},
            "same_class": self.same_class,
        }

    def rows(self, whose: str = "") -> Rows:
        worst = sorted(self.errors.items(), key=lambda pair: -pair[1])
        lines = [f"{percent(self.error)} on {counted(self.samples, f'{whose}sample')}"]
        if self.scores:
            lines[0] += ", by your metric: {:.4g} in float, and {:.4g} now".format(*self.scores)
        if self.scores or len(worst) > 1:
            lines += [f"{percent(x):>8}  {name}" for name, x in worst[:PARTS_SHOWN]]
            lines += [f"and {counted(len(x), 'smaller one')}" for x in [worst[PARTS_SHOWN:]] if x]
        rows = [("error", "\n".join(lines))]
        if self.same_class is not None:
            rows.append(("class", f"the float model's for {percent(self.same_class)} of them"))
        return rows


class Tally:
    """Adds samples up, and keeps only two sums of each part."""

    def __init__(self) -> None:
        self._sums: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._shares: set[str] = set()  # of integers, whose error is the share that differs
        self._agreements: list[float] = []
        self._count = 0

    def add(self, ours: Arrays, right: Arrays, parts: Parts) -> None:
        self._count += 1
        for output, values in right.items():
            names, labels = parts.get(output, (("",), np.zeros(values.size, np.intp)))
            terms = _terms(np.asarray(ours[output]), values)
            sums = (np.bincount(labels.reshape(-1), x.reshape(-1), len(names)) for x in terms)
            for part, gaps, sizes in zip(names, *sums, strict=True):
                name = f"{output}, from {part}" if part else output
                self._sums[name].append((gaps, sizes))
                self._shares |= {name} if values.dtype.kind != "f" else set()
        for output, values in right.items() if len(right) == 1 and not parts else ():
            if _holds_classes(values) and ours[output].shape == values.shape:
                picks = [
                    x.reshape(len(np.atleast_2d(x)), -1).argmax(1) for x in (ours[output], values)
                ]
                self._agreements.append(float(np.mean(picks[0] == picks[1])))

    def accuracy(self) -> Accuracy:
        errors, spreads = {}, {}
        for name, rows in self._sums.items():
            (gaps, sizes), power = np.transpose(rows), 1 if name in self._shares else 0.5
            with np.errstate(all="ignore"):
                errors[name] = float(_ratio(gaps.sum(), sizes.sum()) ** power)
                # The jackknife: how far the error moves when each sample is left out.
                others = _ratio(gaps.sum() - gaps, sizes.sum() - sizes) ** power
                spreads[name] = float(np.nan_to_num(others.std() * math.sqrt(len(rows) - 1)))
        same = float(np.mean(self._agreements)) if len(self._agreements) == self._count else None
        return Accuracy(self._count, errors, same, spreads)


def _holds_classes(values: Array) -> bool:
    row = np.atleast_2d(values).shape[1:]
    return values.dtype.kind == "f" and values.size > 0 and 1 < max(row) == math.prod(row)


def _ratio(gaps: Any, sizes: Any) -> Any:
    return np.where(gaps > 0, gaps / sizes, 0.0)


def _terms(ours: Array, right: Array) -> tuple[Array, Array]:
    """Each element's squared gap and squared size. An output of another shape is all wrong."""
    if right.dtype.kind != "f":
        differs = ours != right if ours.shape == right.shape else np.ones(right.shape)
        return np.asarray(differs, float), np.ones(right.shape)
    sizes = np.abs(right, dtype=float)
    sizes = np.where(sizes < MASK, sizes, 0) ** 2
    if ours.shape != right.shape:
        return sizes, sizes
    return np.square(gaps_between(ours, right), dtype=float), sizes
