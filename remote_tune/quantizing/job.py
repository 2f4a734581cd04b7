"""From a float model and samples to the fastest int8 file that is still accurate."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from remote_tune.api.explanation import profile_target
from remote_tune.api.models.accuracy import accuracy_on
from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.fastest import settled_on
from remote_tune.api.models.inputs import Samples, SampleSource, front_of
from remote_tune.api.models.loading import load_model
from remote_tune.api.session import Session, print_notice
from remote_tune.checking.accuracy import percent
from remote_tune.errors import Error, UsageError, option
from remote_tune.files import scratch_folder, tracking_inputs, write_whole
from remote_tune.graph.model import Model
from remote_tune.outputs import prepare_output
from remote_tune.protocol.meter import Notify
from remote_tune.quantizing.costs import Costs
from remote_tune.quantizing.quantizer import Metric, Progress, Quantizer
from remote_tune.quantizing.results import Float16Advice, QuantizeResult
from remote_tune.quantizing.search import Search
from remote_tune.schedules.limits import Target
from remote_tune.schedules.sums import lack_of_float16_arithmetic

MIN_SAMPLES = 8
MOST_FOR_FLOAT16 = 16  # samples, each of which is a run on the board
LEAST_GAIN = 1.03
UNSUITED = {
    "dtype": "it also says whether float16 would do better",
    "sum": "it also says whether float16 would do better",
    "state": "give the state's tensors in .npz samples, as the float model had them",
    "last_token": "add it when you tune and export the result",
    "image": "calibrate on photos, and add it when you tune and export the result",
}

Load = Callable[..., Model | DropIn]


def quantize_model(
    path: str | Path,
    samples: SampleSource,
    output: str | Path,
    where: Session | str | None = None,
    *,
    max_error: float = 0.02,
    metric: Metric | None = None,
    device: str | None = None,
    threads: int | None = None,
    progress: Progress = lambda *_: None,
    notify: Notify = print_notice,
    **options: Any,
) -> QuantizeResult:
    """Write the fastest mix of int8 and float layers whose error is within `max_error`.

    `samples` is a folder, or a list of files, arrays or dicts of arrays. `where` is a session, a
    profile's name, or None for this machine; `device` and `threads` choose within the last two.
    The options are `load_model`'s. `metric` takes an iterator of SampleResult, and returns a score
    that is higher for better outputs; `max_error` is then the share of it that may be lost.
    If no plan is both within the error and faster, it raises Error and writes nothing.
    """
    path, output = Path(path), Path(output)
    if not 0 < max_error < 1:
        raise UsageError(f"{option('max_error')} must be above 0 and under 100%")
    for keyword in (x for x in UNSUITED if options.pop(x, None)):
        raise UsageError(f"quantising takes no {option(keyword)}: {UNSUITED[keyword]}")
    load = functools.partial(load_model, **options)
    with tracking_inputs():
        given = Samples(model := load(path), samples, notify)
        prepare_output(output)
    _check_request(model, given, output)
    with contextlib.ExitStack() as stack:
        front, folder = front_of(model), stack.enter_context(scratch_folder())
        outputs = model.outline.outputs if isinstance(model, DropIn) else [*front.imported.outputs]
        quantizer = Quantizer(front, outputs, given, folder, metric, progress)
        groups = stack.enter_context(contextlib.closing(quantizer)).calibrate()
        if isinstance(where, str):
            session, target = None, profile_target(where, device, threads)
        else:
            session = where or stack.enter_context(
                Session(device=device, threads=threads, notify=notify)
            )
            stack.enter_context(settled_on(session, getattr(model, "largest", front)))
            target = session.target
        job = _Job(model, load, given, quantizer, session, target, max_error, progress)
        return job.run(groups, output)


def _check_request(model: Model | DropIn, samples: Samples, output: Path) -> None:
    parts = model.parts if isinstance(model, DropIn) else [model]
    if any(part.quantized for part in parts):
        raise UsageError(f"{model.path} is already quantised: give its float model")
    if any(part.imported.graph.states or part.imported.draws for part in parts):
        raise UsageError(
            f"{model.path} keeps state or draws random values, and cannot be calibrated"
        )
    if output.suffix.lower() != (suffix := model.path.suffix.lower()):
        raise UsageError(f"{output} must end in {suffix}, as the model's own name does")
    if not output.parent.is_dir() or output.is_dir():
        raise UsageError(f"cannot write {output}: name a file, and create the folder first")
    if len(samples) < MIN_SAMPLES:
        raise UsageError(
            f"{samples.label} has too few samples, {len(samples)}: quantising needs {MIN_SAMPLES}, "
            "and is better with 100, since half calibrate and half measure the error"
        )


class _Job:
    def __init__(
        self,
        model: Model | DropIn,
        load: Load,
        samples: Samples,
        quantizer: Quantizer,
        session: Session | None,
        target: Target,
        max_error: float,
        progress: Progress,
    ) -> None:
        self._model, self._load, self._samples, self._quantizer = model, load, samples, quantizer
        self._session, self._target, self._max_error = session, target, max_error
        # A simulated board's times are this machine's.
        self._is_timed = bool(session) and not target.device.simulated
        self._costs = Costs(target, session if self._is_timed else None, samples[0])
        self._progress, self._verb = progress, "timing" if self._is_timed else "estimating"

    def run(self, groups: Sequence[Sequence[str]], output: Path) -> QuantizeResult:
        quantizer, every = self._quantizer, frozenset(range(len(groups)))
        self._progress(f"{self._verb} each layer in float and in int8", 0, 1)
        whole, names = quantizer.write(every)
        before = self._costs.of_groups(self._load(quantizer.folded), groups)
        after = self._costs.of_groups(self._load(whole), names)
        gains = [a - b for a, b in zip(before, after, strict=True)]
        plans = Search(quantizer, gains, self._max_error, self._progress).plans()

        self._progress(f"{self._verb} the plans that are within the error", 0, 1)
        files = [quantizer.write(plan)[0] for plan in plans]
        lacks_half = lack_of_float16_arithmetic(self._target)
        halved = [] if lacks_half else [self._load(self._model.path, dtype="float16")]
        base, *costs = self._costs.totals([self._model, *map(self._load, files), *halved])
        gaining = [n for n in range(len(plans)) if costs[n] * LEAST_GAIN < base]
        best = min(gaining, key=costs.__getitem__, default=None)
        advice = Float16Advice(False, lacks_half)
        if halved:
            advice = self._advice(
                halved[0], base / costs[-1], 1 if best is None else base / costs[best]
            )
        if best is None:
            raise Error(f"{self._shortfall(base, costs[: len(plans)], every)}. {advice}")
        write_whole(output, files[best].read_bytes())
        layers = [
            tuple(x for n in sorted(own) for x in groups[n])
            for own in (plans[best], every - plans[best])
        ]
        times = (costs[best] if self._is_timed else None), (base if self._is_timed else None)
        facts = quantizer.accuracy(plans[best]), self._max_error, base / costs[best]
        notes = tuple(front_of(self._model).imported.preprocessing.notes)
        return QuantizeResult(
            output, self._target, layers[0], layers[1], *facts, *times, advice, notes
        )

    def _shortfall(self, base: float, costs: Sequence[float], every: frozenset[int]) -> str:
        error = percent(self._quantizer.accuracy(every).error)
        speed = (
            f"the best within it has {base / min(costs):.2f} times float32's speed, and "
            if costs
            else ""
        )
        return (
            f"no int8 plan for {self._model} is both within {percent(self._max_error)} and faster "
            f"on {self._target.device.label}, so nothing was written: {speed}with every layer in "
            f"int8 the error is {error}"
        )

    def _advice(self, halved: Model | DropIn, speedup: float, to_beat: float) -> Float16Advice:
        speed = f"{speedup:.2f} times float32's speed{'' if self._is_timed else ', estimated'}"
        if speedup < to_beat * LEAST_GAIN:
            return Float16Advice(False, speed, speedup)
        if not self._is_timed or not self._session:
            unknown = f"run it on the board with {option('samples')} for its error"
            return Float16Advice(None, f"{speed}; {unknown}", speedup)
        self._progress("measuring float16's error", 0, 1)
        held_out = map(self._samples.__getitem__, self._quantizer.held_out[:MOST_FOR_FLOAT16])
        error = accuracy_on(self._session, halved, held_out).error
        reason = f"{speed}, at an error of {percent(error)}"
        return Float16Advice(error <= self._max_error, reason, speedup, error)
