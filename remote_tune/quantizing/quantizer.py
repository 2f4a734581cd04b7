"""A calibrated quantiser, which writes any plan and measures it against the float model."""

import contextlib
import dataclasses
import functools
import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remote_tune.api.models.inputs import Samples
from remote_tune.checking.accuracy import Accuracy, Tally
from remote_tune.checking.concatenations import Concatenations
from remote_tune.checking.process import CannotRun, RemoteFile
from remote_tune.checking.reference import Arrays, Reference
from remote_tune.errors import Error, UsageError, option
from remote_tune.graph.model import Model

LIMIT_S = 600.0
MOST_CALIBRATED, MOST_PROBED = 64, 6  # samples

Plan = frozenset[int]  # the groups of layers that are in int8
Progress = Callable[[str, int, int], None]  # a stage, and how many of its steps are done, of all


@dataclass(frozen=True)
class SampleResult:
    """What a metric is given for each sample."""

    sample: Any  # its file's path, or the item that was given
    outputs: Arrays
    float_outputs: Arrays


Metric = Callable[[Iterator[SampleResult]], float]


class Quantizer:
    """Every other sample calibrates, and the rest are held out. All wait in `folder`."""

    def __init__(
        self,
        model: Model,
        outputs: Sequence[str],
        samples: Samples,
        folder: Path,
        metric: Metric | None,
        progress: Progress,
    ) -> None:
        self._model, self._outputs, self._samples = model, outputs, samples
        self._folder, self._metric, self._progress = folder, metric, progress
        self.calibrated = range(0, len(samples), 2)[:MOST_CALIBRATED]
        self.held_out = [n for n in range(len(samples)) if n not in self.calibrated]
        self.folded = folder / f"float{model.path.suffix.lower()}"
        self.accuracy = functools.cache(self._accuracy)
        self._file = RemoteFile(model.path, LIMIT_S, model.imported.subgraph, __package__)

    def close(self) -> None:
        self._file.close()

    def calibrate(self) -> list[list[str]]:
        """Read every sample, and find the ranges. Returns the layers of each group."""
        if not (groups := self._call("prepare", self.folded, self._outputs)):
            raise UsageError(f"{self._model} has no convolution or product with float32 weights")
        imported = self._model.imported
        for number in self._steps("reading the samples", range(len(self._samples))):
            self._keep(number, {**self._samples[number], **imported.fixed})
        with contextlib.closing(RemoteFile(self._model.path, LIMIT_S, imported.subgraph)) as file:
            reference = Reference(file, self._outputs)
            concatenations = Concatenations(reference)
            needed = [*self.calibrated[:MOST_PROBED], *self.held_out]
            for number in self._steps("running the float model", needed):
                inputs = self._kept(number)
                try:
                    results = reference.run(inputs)
                except CannotRun as reason:
                    raise Error(
                        f"{file.runtime.title} cannot run {self._model}: {reason}"
                    ) from None
                right = {name: results[name] for name in self._outputs}
                self._keep(f"{number}.right", (right, concatenations.parts(inputs, right)))
        passes = [(n, is_first) for is_first in (True, False) for n in self.calibrated]
        for number, is_first in self._steps("calibrating", passes):
            self._call("observe", self._kept(number), is_first)
        return groups

    def write(self, plan: Plan, stem: str = "") -> tuple[Path, list[list[str]]]:
        """Returns the file, and the names that each group's layers have in it."""
        path = self.folded.with_stem(stem or f"plan{hash(plan):x}")
        return path, self._call("write", plan, path)

    def harm(self, group: int) -> float:
        """The error of one group alone, on a few of the samples that calibrated."""
        with self._written(frozenset([group])) as path:
            return self._tallied(path, self.calibrated[:MOST_PROBED]).error

    def _accuracy(self, plan: Plan) -> Accuracy:
        with self._written(plan) as path:
            accuracy = self._tallied(path, self.held_out)
            if not self._metric:
                return accuracy
            scores = self._float_score, float(self._metric(self._results(path)))
        return dataclasses.replace(accuracy, scores=scores)

    @functools.cached_property
    def _float_score(self) -> float:
        assert self._metric
        if not (score := float(self._metric(self._results(None)))) or not math.isfinite(score):
            wanted = "a score that is higher for better outputs, and is not 0 for the float model"
            raise UsageError(f"{option('metric')} gave {score}, and must give {wanted}")
        return score

    def _results(self, path: Path | None) -> Iterator[SampleResult]:
        for number in self.held_out:
            right, _ = self._kept(f"{number}.right")
            outputs = self._call("run", path, self._kept(number)) if path else right
            yield SampleResult(self._samples.items[number], outputs, right)

    def _tallied(self, path: Path, numbers: Sequence[int]) -> Accuracy:
        tally = Tally()
        for number in numbers:
            tally.add(self._call("run", path, self._kept(number)), *self._kept(f"{number}.right"))
        return tally.accuracy()

    @contextlib.contextmanager
    def _written(self, plan: Plan) -> Iterator[Path]:
        yield (path := self.write(plan, f"trial{hash(plan):x}")[0])
        path.unlink()

    def _steps(self, stage: str, items: Sequence[Any]) -> Iterator[Any]:
        for done, item in enumerate(items):
            self._progress(stage, done, len(items))
            yield item

    def _keep(self, name: object, item: object) -> None:
        (self._folder / f"{name}.pickle").write_bytes(pickle.dumps(item))

    def _kept(self, name: object) -> Any:
        return pickle.loads((self._folder / f"{name}.pickle").read_bytes())

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._file.call(method, *arguments)
        except CannotRun as reason:
            title = self._file.runtime.title
            raise Error(f"{title}'s quantiser cannot take {self._model}: {reason}") from None
