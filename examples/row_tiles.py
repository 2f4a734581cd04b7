"""A template for matmul, as short as one can be. docs/extending.md walks through it."""

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.schedules import bounds
from remote_tune.schedules.epilogue import Epilogue
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Workload
from remote_tune.workloads.matmul import Matmul


class RowTiles(Template):
    """Each work-item, or each task of a CPU, computes a few rows of one vector of columns."""

    name = "row_tiles"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        return (
            isinstance(workload, Matmul)
            and len(workload.a) == len(workload.b) == 2
            and not workload.transpose
            and workload.dtype == "float32"
        )

    def space(self, workload: Matmul, limits: Limits) -> Space:
        rows, columns = workload.output_shape
        space = Space()
        # Only tiles that divide their axis, so that the kernel needs no code for the edges.
        space.knob("tile_rows", bounds.divisors(rows, 16))
        space.knob("tile_columns", [lanes for lanes in (1, 2, 4, 8) if columns % lanes == 0])
        bounds.bound_tiles(space, limits, {"tile_rows": rows, "tile_columns": columns})
        if limits.opencl:
            bounds.add_groups(
                space,
                limits,
                lambda tile_columns: columns // tile_columns,
                lambda tile_rows: rows // tile_rows,
            )
        # A guess at relative speed: products for each value that is loaded.
        space.feature(
            "prior", lambda outputs, tile_rows, tile_columns: outputs / (tile_rows + tile_columns)
        )
        return space

    def emit(
        self,
        builder: ProgramBuilder,
        workload: Matmul,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        (rows, columns), depth = workload.output_shape, workload.depth
        height, lanes = config["tile_rows"], config["tile_columns"]
        epilogue = Epilogue.of(workload, limits, tensors)
        with builder.kernel(self.name, limits.dtype, workload.flops) as k:
            grid = k.grid(columns // lanes, rows // height, 1, group=bounds.group_of(config))
            for x, y, _ in grid:
                top, left = y * height, x * lanes
                bias = epilogue.initial(k, left, lanes, lanes, 1)
                sums = [k.register(bias) for _ in range(height)]
                for step in k.range(depth):  # a loop in the kernel
                    b = k.load(tensors["b"], step * columns + left, lanes)
                    for row, total in enumerate(sums):  # a loop in Python: unrolled
                        a = k.load(tensors["a"], (top + row) * depth + step)
                        k.assign(total, a * b + total.value)
                for row, total in enumerate(sums):
                    epilogue.store(k, (top + row) * columns + left, total.value, lanes, left)
