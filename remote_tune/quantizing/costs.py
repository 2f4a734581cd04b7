"""What whole models and their layers cost on a board: timed there, or estimated for its profile."""

from collections import Counter
from collections.abc import Mapping, Sequence

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.execution import Executor
from remote_tune.api.session import Session
from remote_tune.checking.reference import Arrays
from remote_tune.graph.layers import Layer
from remote_tune.graph.model import Model
from remote_tune.graph.naming import main_origin, own_origins
from remote_tune.lowering.estimates import layer_cycles
from remote_tune.schedules.limits import Target

ROUNDS = 6  # in which the models take turns. Each keeps its fastest


class Costs:
    """With no session they are estimates, and only their ratios mean anything."""

    def __init__(self, target: Target, session: Session | None, sample: Arrays) -> None:
        self._target, self._session, self._sample = target, session, sample
        self._executors: dict[int, tuple[Model, Executor]] = {}

    def totals(self, models: Sequence[Model | DropIn]) -> list[float]:
        rounds = [[self._run(x)[0] for x in models] for _ in range(ROUNDS if self._session else 1)]
        return [min(each) for each in zip(*rounds, strict=True)]

    def of_groups(self, model: Model | DropIn, groups: Sequence[Sequence[str]]) -> list[float]:
        """The cost of each group of the file's operators, with all that is fused into them."""
        rounds = [self._run(model)[1] for _ in range(ROUNDS if self._session else 1)]
        return [min(sum(costs[name] for name in own) for costs in rounds) for own in groups]

    def _run(self, model: Model | DropIn) -> tuple[float, Counter[str]]:
        total, by_name = 0.0, Counter[str]()
        for part in model.parts if isinstance(model, DropIn) else [model]:
            whole, layers = self._run_part(part)
            total += whole
            for origins, cost in zip(own_origins(list(layers)), layers.values(), strict=True):
                if main := main_origin(origins):
                    by_name[main.name] += cost  # type: ignore[assignment]
        return total, by_name

    def _run_part(self, part: Model) -> tuple[float, Mapping[Layer, float]]:
        given = {name: x for name, x in self._sample.items() if name in part.inputs}
        if not self._session:
            layers = layer_cycles(part.entry_for(given), self._target)
            return sum(layers.values()), layers
        _, execute = self._executors.setdefault(id(part), (part, Executor(self._session, part)))
        _, _, compiled, done = execute.first_run(given)
        times = dict.fromkeys(compiled.layers, 0.0)
        for launch, ran in zip(compiled.program.launches, done.measurement.launches, strict=True):
            times[compiled.layers[int(launch.label)]] += 0 if launch.setup else ran.time_ms
        return done.measurement.wall_ms, times
