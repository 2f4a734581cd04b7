"""Products with block-quantised weights: in register tiles, or on a GPU in cooperating groups."""

import math

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.nodes import Expr
from remote_tune.schedules import bounds, gpu_cost
from remote_tune.schedules.blocks import costs
from remote_tune.schedules.blocks.centred import CentredTile, CentredWeights, can_centre
from remote_tune.schedules.blocks.dots import Dot, dot_for
from remote_tune.schedules.blocks.rows import (
    Rows,
    computed_row,
    in_whole_blocks,
    live_rows,
    round_block,
    stored_row,
)
from remote_tune.schedules.blocks.tile import BlockTile, Weights
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.contraction import panel_cases
from remote_tune.schedules.contraction.tiled import add_prior
from remote_tune.schedules.epilogue import Epilogue
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Workload
from remote_tune.workloads.blocks import PANEL, BlockMatmul

MOST_GROUP_ROWS = 8  # with more, sharing the weights among rows gains more than a full GPU does
ROUNDING_OPERATIONS = 8  # for an element
ROW_GROUP = 32  # work-items that share a norm's row
PROLOGUE_BYTES = 1024  # of local memory, for its reductions


def _dot(workload: BlockMatmul, limits: Limits, rows: int) -> Dot | None:
    return dot_for(limits, rows) if workload.activations == "int8" else None


def _cpu_lanes(workload: BlockMatmul, limits: Limits) -> int:
    return dot.lanes if (dot := _dot(workload, limits, 1)) else limits.lanes


def _row_lanes(limits: Limits) -> int:
    return 1 if limits.arch == "x86_64" else 4


def _instruction(workload: BlockMatmul, limits: Limits, rows: int) -> str:
    return dot.name if (dot := _dot(workload, limits, rows)) else "floats"


def _store(
    k: KernelWriter, epilogue: Epilogue, row: Expr, column: Expr, value: Expr, valid: int
) -> None:
    valid = min(valid, value.lanes)
    value = value + epilogue.initial(k, column, value.lanes, valid, 1)
    epilogue.store(k, row * epilogue.target.shape[-1] + column, value, valid, column)


class BlockTiles(Template):
    name = "blocks"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        return isinstance(workload, BlockMatmul)

    def space(self, workload: BlockMatmul, limits: Limits) -> Space:
        (_, columns), rows, space = workload.b, workload.rows, Space()
        lanes, padded = (
            _cpu_lanes(workload, limits) if limits.cpu else 1,
            columns + -columns % PANEL,
        )
        space.knob("tile_rows", [1, 2, 3, 4, 6, 8])
        space.knob("tile_columns", [n * lanes for n in (1, 2, 4) if padded % (n * lanes) == 0])
        bounds.bound_tiles(space, limits, {"tile_rows": rows, "tile_columns": padded})
        if limits.cpu:
            space.knob("unpack", [0, 1] if rows > 1 else [0])
            space.knob("prefetch", [0, 1])
        bounds.add_groups(
            space,
            limits,
            lambda tile_columns: ceil_div(columns, tile_columns),
            lambda tile_rows: ceil_div(rows, tile_rows),
        )
        x, dots = space.columns, [_dot(workload, limits, n) for n in (2, 1)]
        if limits.cpu:
            even, odd = (costs.cpu_cycles(x, workload, limits, dot, lanes) for dot in dots)
            x["cycles"] = np.where(x["tile_rows"] % 2, odd, even)
        else:
            x["cycles"] = costs.tile_cycles(x, workload, limits, dots[0])
        add_prior(
            space, workload, limits, gpu_cost.launch(limits) * (workload.activations == "int8")
        )
        return space

    def describe(self, workload: BlockMatmul, limits: Limits, config: Config) -> str:
        rows, columns = config["tile_rows"], config["tile_columns"]
        words = (
            f"tiles of {rows} rows x {columns} columns, by {_instruction(workload, limits, rows)}"
        )
        words += "; each panel is unpacked once" if config.get("unpack") else ""
        return (
            words
            + ("; prefetched" if config.get("prefetch") else "")
            + bounds.describe_group(config)
        )

    def emit(
        self,
        builder: ProgramBuilder,
        workload: BlockMatmul,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        height, width, (depth, columns) = config["tile_rows"], config["tile_columns"], workload.b
        dot, blocks = _dot(workload, limits, height), workload.format.blocks(depth)
        woven = height if costs.is_woven(limits, dot, height) else 1
        key = tensors["a"], live_rows(tensors["output"]), workload.format, workload.activations
        rows = builder.once(
            (*key, dot, woven), lambda: self._rows(builder, workload, limits, tensors, dot, woven)
        )
        epilogue, is_gpu = Epilogue.of(workload, limits, tensors), not limits.cpu
        is_centred = bool(config.get("unpack")) and can_centre(workload.format, dot)
        lanes = width if is_gpu else _cpu_lanes(workload, limits)
        panels, tiles = ceil_div(columns, width), ceil_div(live_rows(tensors["output"]), height)
        with builder.kernel(self.name, "float32", workload.flops) as k:
            for panel, own, _ in k.grid(
                panels, tiles if is_gpu else 1, 1, group=bounds.group_of(config)
            ):
                column = panel * width
                terms = column, width // lanes, lanes, bool(config.get("prefetch"))
                weights = (CentredWeights if is_centred else Weights)(
                    k, workload, tensors, dot, *terms
                )
                weights = weights.unpacking() if config.get("unpack") else weights
                for number in [own] if is_gpu else k.range(tiles):
                    first = number * height
                    if woven == 1:
                        first = k.min(first, workload.rows - height)  # the last moves back
                    tile = (CentredTile if is_centred else BlockTile)(
                        weights, rows, first, height, _row_lanes(limits)
                    )
                    for block in k.range(blocks):
                        tile.add_block(block)
                    # A work-item must not store the rows that it shares, or those past the end.
                    rest = workload.rows % height if is_gpu else 0
                    kept = range(rest) if woven > 1 else range(height - rest, height)
                    for valid in panel_cases(k, column, width, columns):
                        for n, registers in enumerate(tile.sums):
                            with k.when(not rest or n in kept or number < workload.rows // height):
                                for at, x in zip(range(0, valid, lanes), registers, strict=False):
                                    _store(k, epilogue, first + n, column + at, x.value, valid - at)

    def _rows(
        self,
        builder: ProgramBuilder,
        workload: BlockMatmul,
        limits: Limits,
        tensors: Tensors,
        dot: Dot | None,
        woven: int,
    ) -> Rows:
        it, live = workload.format, live_rows(tensors["output"])
        if workload.activations != "int8":
            return Rows.of_floats(in_whole_blocks(builder, limits, workload, tensors["a"]), it)
        rows = Rows.allocated(builder.scratch, workload, workload.rows, dot, woven)
        operations = ROUNDING_OPERATIONS * math.prod(workload.a)
        if tensors.prologue:
            size = min(ROW_GROUP, limits.max_group, limits.backend.max_item_sizes[0])
            with builder.group_kernel("round", "float32", 2 * operations) as group:
                for (row,) in group.groups(size, live):
                    source = computed_row(group, tensors.prologue, row)
                    for block in group.shared(rows.blocks):
                        round_block(group, limits, it, dot, source, (rows, row), block)
            return rows
        a = in_whole_blocks(builder, limits, workload, tensors["a"])
        with builder.kernel("round", "float32", operations) as k:
            for (number,) in k.grid(live * rows.blocks):
                row, block = number // rows.blocks, number % rows.blocks
                round_block(k, limits, it, dot, stored_row(k, a, row), (rows, row), block)
        return rows


class BlockGroups(Template):
    """For a token: a work-group takes some columns of one row, and its items share their sums.

    Each group rounds the row for itself, and works out a norm before it: that costs less than a
    launch.
    """

    name = "block_groups"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        is_short = isinstance(workload, BlockMatmul) and workload.rows <= MOST_GROUP_ROWS
        return is_short and limits.backend.is_gpu

    def space(self, workload: BlockMatmul, limits: Limits) -> Space:
        (depth, columns), it, space = workload.b, workload.format, Space()
        blocks, dot = it.blocks(depth), _dot(workload, limits, 1)
        space.knob("tile_columns", [1, 2, 4])
        bounds.bound_tiles(space, limits, {"tile_columns": PANEL})
        panels = ceil_div(columns, PANEL)
        space.knob("group_columns", [PANEL * n for n in bounds.divisors(panels, 16)])
        space.knob(
            "splits", {*bounds.divisors(blocks, 32), *(n for n in (2, 4, 8, 16) if n < blocks)}
        )
        rounded = (
            blocks * (it.block + 8 if dot else 4 * it.block) * (workload.activations == "int8")
        )
        space.bound(
            "local memory fits",
            "the rounded row and the partial sums wait there",
            lambda group_columns, splits: (
                rounded + PROLOGUE_BYTES + 4 * group_columns * splits
                <= limits.backend.local_memory_bytes
            ),
        )
        bounds.add_cooperating_groups(space, limits)
        space.columns["groups"] = workload.rows * ceil_div(columns, space.columns["group_columns"])
        space.columns["cycles"] = costs.group_cycles(space.columns, workload, limits, dot)
        add_prior(space, workload, limits)
        return space

    def describe(self, workload: BlockMatmul, limits: Limits, config: Config) -> str:
        return (
            f"a work-group of {config['group_x']} takes {config['group_columns']} columns, "
            f"{config['tile_columns']} at a time, by {_instruction(workload, limits, 1)}; each sum "
            f"is in {config['splits']} part(s)"
        )

    def emit(
        self,
        builder: ProgramBuilder,
        workload: BlockMatmul,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        lanes, width, splits = (config[x] for x in ("tile_columns", "group_columns", "splits"))
        (depth, columns), it, dot = workload.b, workload.format, _dot(workload, limits, 1)
        blocks, norm = it.blocks(depth), tensors.prologue
        a = norm or in_whole_blocks(builder, limits, workload, tensors["a"])
        epilogue, counts = Epilogue.of(workload, limits, tensors), (splits, width // lanes)
        with builder.group_kernel(self.name, "float32", workload.flops) as k:
            parts, live = k.local("parts", splits * width), live_rows(tensors["output"])
            for group, row in k.groups(config["group_x"], ceil_div(columns, width), live):
                if isinstance(a, Tensor) and workload.activations != "int8":
                    rows, own = Rows.of_floats(a, it), row
                else:
                    source = (
                        stored_row(k, a, row) if isinstance(a, Tensor) else computed_row(k, a, row)
                    )
                    rows, own = Rows.allocated(k.local, workload, 1, dot), 0
                    for block in k.shared(blocks):
                        round_block(k, limits, it, dot, source, (rows, own), block)
                    k.barrier()
                for item in k.shared(splits * width // lanes):
                    split, vector = k.unravel(item, counts)
                    weights = Weights(
                        k, workload, tensors, dot, group * width + vector * lanes, 1, lanes
                    )
                    tile = BlockTile(weights, rows, own, 1, _row_lanes(limits))
                    for n in k.range(ceil_div(blocks - split, splits)):
                        tile.add_block(n * splits + split)
                    k.store(parts, split * width + vector * lanes, tile.sums[0][0].value)
                k.barrier()
                for column in k.shared(k.min(width, columns - group * width)):
                    (total,) = k.zeros(1, 1)
                    for split in k.range(splits):
                        k.assign(total, total.value + k.load(parts, split * width + column))
                    _store(
                        k, epilogue, row, k.min(group * width + column, columns - 1), total.value, 1
                    )
