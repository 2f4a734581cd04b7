"""A new operator, `rowsum a=ROWSxCOLUMNS`, and its template. See docs/extending.md."""

from collections.abc import Mapping
from dataclasses import dataclass

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Role
from remote_tune.schedules import bounds
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Array, Expected, Shape, Workload, check_size, shape_text
from remote_tune.workloads.parsing import read_shape


@dataclass(frozen=True)
class RowSum(Workload):
    a: Shape

    def __post_init__(self) -> None:
        if len(self.a) != 2:
            raise UsageError(f"a={shape_text(self.a)} needs two sizes: rows and columns")
        check_size(self.tensors[0])

    def __str__(self) -> str:
        return f"rowsum a={shape_text(self.a)}"

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return (
            Buffer("a", "float32", self.a, Role.INPUT),
            Buffer("output", "float32", self.a[:1], Role.OUTPUT),
        )

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Expected]:
        sums = inputs["a"].sum(axis=1, dtype="float64").astype("float32")
        return {"output": Expected(sums, atol=1e-6 * self.a[1], rtol=1e-5)}


class VectorSums(Template):
    name = "vector_sums"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        return isinstance(workload, RowSum)

    def space(self, workload: RowSum, limits: Limits) -> Space:
        space = Space()
        space.knob("lanes", [lanes for lanes in (1, 2, 4, 8) if workload.a[1] % lanes == 0])
        if limits.opencl:
            bounds.add_groups(space, limits, lambda: workload.a[0], lambda: 1)
        return space

    def emit(
        self,
        builder: ProgramBuilder,
        workload: RowSum,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        (rows, columns), lanes = workload.a, config["lanes"]
        with builder.kernel(self.name, "float32", rows * columns) as k:
            for row, _, _ in k.grid(rows, 1, 1, group=bounds.group_of(config)):
                total = k.register(k.constant(0, lanes))
                for step in k.range(columns // lanes):
                    part = k.load(tensors["a"], row * columns + step * lanes, lanes)
                    k.assign(total, total.value + part)
                k.store(tensors["output"], row, k.folded("add", total.value))


ENTRY = (RowSum, {"a": read_shape}, "rowsum a=512x512")  # for OPERATORS in workloads/parsing.py
