"""Matrix times vector, where both operands are contiguous along the sum: nothing is packed."""

import itertools

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor, floor_power_of_two
from remote_tune.devices.device import Kind
from remote_tune.expressions.nodes import Expr
from remote_tune.schedules import bounds
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.contraction import Contraction, Offsets, panel_cases, volume
from remote_tune.schedules.contraction.gpu_tile import BLOCK_TERMS, has_two_levels
from remote_tune.schedules.contraction.tiled import add_prior
from remote_tune.schedules.epilogue import Epilogue
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.schedules.templates.matmul import matmul_contraction
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Workload
from remote_tune.workloads.matmul import Matmul

THIN = 16  # with more rows and more columns than this, packing pays for itself


def _lanes(workload: Matmul, limits: Limits) -> int:
    return floor_power_of_two(min(limits.lanes, workload.depth))


class DotProducts(Template):
    name = "dot"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        if not isinstance(workload, Matmul):
            return False
        c = matmul_contraction(workload)
        return c.depth[0].a == c.depth[0].b == 1 and min(volume(c.rows), c.columns.extent) <= THIN

    def space(self, workload: Matmul, limits: Limits) -> Space:
        c, lanes, space = matmul_contraction(workload), _lanes(workload, limits), Space()
        rows, columns = volume(c.rows), c.columns.extent
        space.knob("tile_rows", [1, 2, 3, 4, 8])
        space.knob("tile_columns", [1, 2, 3, 4, 8])
        bounds.bound_tiles(space, limits, {"tile_rows": rows, "tile_columns": columns})
        space.bound(
            "a vector for each output",
            "each output is summed in a whole vector, and all must stay in registers",
            lambda outputs: outputs * lanes <= max(lanes, limits.max_outputs * 0.75),
        )
        speed = 1.0
        if limits.kind is Kind.OPENCL:
            bounds.add_groups(
                space,
                limits,
                lambda tile_columns: ceil_div(columns, tile_columns),
                lambda tile_rows: ceil_div(rows, tile_rows),
            )
            speed = bounds.group_speed(space, limits, volume(c.batch))  # type: ignore[assignment]
        space.feature(
            "cycles",
            lambda tile_rows, tile_columns, outputs: (
                (
                    np.maximum(4, outputs / 2 + tile_rows + tile_columns) * workload.depth / lanes
                    + 8 * outputs
                )
                * (c.products / workload.depth / outputs / limits.threads / speed)
            ),
        )
        add_prior(space, workload, limits)
        return space

    def describe(self, workload: Matmul, limits: Limits, config: Config) -> str:
        return (
            f"{config['tile_rows']} x {config['tile_columns']} dot products at a time, in vectors "
            f"of {_lanes(workload, limits)} along the sum" + bounds.describe_group(config)
        )

    def emit(
        self,
        builder: ProgramBuilder,
        workload: Matmul,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        c, epilogue = matmul_contraction(workload), Epilogue.of(workload, limits, tensors)
        height, width, rows = config["tile_rows"], config["tile_columns"], c.rows[0]
        counts = ceil_div(c.columns.extent, width), ceil_div(rows.extent, height), volume(c.batch)
        with builder.kernel(self.name, limits.dtype, workload.flops) as k:
            for x, y, batch in k.grid(*counts, group=bounds.group_of(config)):
                here = Offsets().at(k, c.batch, batch).moved(rows, y * height)
                here = here.moved(c.columns, x * width)
                for row_count in panel_cases(k, y * height, height, rows.extent):
                    for count in panel_cases(k, x * width, width, c.columns.extent):
                        operands = tensors["a"], tensors["b"]
                        _tile(
                            k,
                            c,
                            here,
                            row_count,
                            count,
                            _lanes(workload, limits),
                            operands,
                            epilogue,
                        )


def _tile(
    k: KernelWriter,
    c: Contraction,
    here: Offsets,
    height: int,
    width: int,
    lanes: int,
    operands: tuple[Tensor, Tensor],
    epilogue: Epilogue,
) -> None:
    sums = [k.registers(width, lanes) for _ in range(height)]
    for register in (register for row in sums for register in row):
        k.assign(register, k.constant(0, lanes))
    a, b = k.let(here.a), k.let(here.b)

    def add(step: Expr, valid: int) -> None:
        left = [
            k.gather(operands[0], a + step + n * c.rows[0].a, lanes, valid) for n in range(height)
        ]
        for column in range(width):
            right = k.gather(operands[1], b + step + column * c.columns.b, lanes, valid)
            for row, vector in zip(sums, left, strict=True):
                k.assign(row[column], vector * right + row[column].value)

    whole, tail = divmod(c.depth[0].extent, lanes)
    done = 0
    if k.device.opencl and has_two_levels(k.dtype, whole):
        totals, done = [k.registers(width, lanes) for _ in sums], whole - whole % BLOCK_TERMS
        pairs = list(zip(itertools.chain(*totals), itertools.chain(*sums), strict=True))
        for total, _ in pairs:
            k.assign(total, 0)
        for block in k.range(whole // BLOCK_TERMS):
            for index in k.range(BLOCK_TERMS):
                add((block * BLOCK_TERMS + index) * lanes, lanes)
            for total, part in pairs:
                k.assign(total, total.value + part.value)
                k.assign(part, 0)
    for index in k.range(whole - done):
        add((done + index) * lanes, lanes)
    if tail:
        add(whole * lanes, tail)
    for total, part in pairs if done else ():
        k.assign(part, total.value + part.value)
    for number, row in enumerate(sums):
        for column, register in enumerate(row):
            value = k.folded("add", register.value) + epilogue.initial(
                k, here.bias + column, 1, 1, 1
            )
            index = here.out + (number * c.rows[0].out + column)
            epilogue.store(k, index, value, 1, here.bias + column)
