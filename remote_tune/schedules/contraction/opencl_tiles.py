"""A contraction in OpenCL: one register tile for each work-item, and no local memory."""

import math

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor
from remote_tune.devices.mali import Family
from remote_tune.expressions.nodes import Expr
from remote_tune.schedules import bounds, contraction
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.contraction import (
    Axis,
    Contraction,
    Offsets,
    Panel,
    RowRun,
    Tile,
    volume,
)
from remote_tune.schedules.epilogue import Epilogue
from remote_tune.schedules.limits import Limits
from remote_tune.search.space import Column, Config, Space

MAX_UNROLLED_PRODUCTS = 1024
MAX_WASTE = 1.3


def _axes(c: Contraction) -> tuple[tuple[Axis, ...], Axis, Axis]:
    """The rows as untiled axes, then lines (an image's height), then rows proper (its width)."""
    *outer, lines, rows = c.rows if len(c.rows) > 1 else (Axis(1), *c.rows)
    return tuple(outer), lines, rows


def _columns_first(c: Contraction) -> bool:
    """Neighbouring work-items should store to neighbouring addresses."""
    return c.columns.out == 1


def add_knobs(space: Space, c: Contraction, limits: Limits) -> None:
    """Adds the feature `cycles` too: an estimate, for the template to make its prior from."""
    outer, lines, rows = _axes(c)
    columns, lanes = c.columns.extent, limits.lanes
    space.knob("tile_lines", {1, 2, 3, 4, 7, 8, 16, 32})
    space.knob("tile_rows", {*range(1, 9), 10, 12, 14, 16, 32, *bounds.divisors(rows.extent, 64)})
    space.knob("tile_columns", {1, 2, 4, 8, 16, 32, 64, 3 * lanes})
    extents = {"tile_lines": lines.extent, "tile_rows": rows.extent, "tile_columns": columns}
    bounds.bound_tiles(space, limits, extents)
    space.feature("vectors", lambda tile_columns: ceil_div(tile_columns, lanes))
    space.feature("sums", lambda tile_lines, tile_rows, vectors: tile_lines * tile_rows * vectors)
    if limits.registers:
        space.bound(
            f"fits {limits.registers} registers",
            "the sums, one row of the vector operand and a scalar must all stay in registers",
            lambda sums, vectors: sums + vectors * (sums > vectors) < limits.registers,
        )
    widest, most = (space.columns[name].max() for name in ("tile_columns", "outputs"))
    space.bound(
        "uses vectors and reuses loads",
        "a tile far smaller than the registers allow spends its time loading",
        lambda tile_columns, outputs: (
            (tile_columns >= min(widest, lanes if limits.registers else lanes // 2))
            & (outputs * (3 if limits.registers else 8) >= most)
        ),
    )
    space.feature(
        "row_tiles",
        lambda tile_lines, tile_rows: (
            volume(outer) * ceil_div(lines.extent, tile_lines) * ceil_div(rows.extent, tile_rows)
        ),
    )
    space.feature(
        "waste",
        lambda row_tiles, tile_lines, tile_rows: (
            row_tiles * tile_lines * tile_rows / volume(c.rows)
        ),
    )
    least = space.columns["waste"].min()
    space.bound(
        "little overlap",
        "a last tile repeats part of its neighbour's work, which must stay small",
        lambda waste: waste <= max(MAX_WASTE, least),
    )
    space.knob("unroll", contraction.unroll_choices(c.depth))
    space.bound(
        "short inner loop",
        "more unrolling spills registers, and costs a Mali's compiler minutes",
        lambda unroll, outputs: (
            unroll * outputs
            <= (MAX_UNROLLED_PRODUCTS if limits.registers else 5 * limits.max_outputs)
        ),
    )
    space.knob("pack", [1] if c.constant or not c.can_read_in_place else [0, 1])
    items = [lambda row_tiles: row_tiles, lambda tile_columns: ceil_div(columns, tile_columns)]
    bounds.add_groups(space, limits, *(items[::-1] if _columns_first(c) else items))
    space.columns["cycles"] = _cycles(space.columns, c, limits) / bounds.group_speed(
        space, limits, volume(c.batch)
    )


def _cycles(x: dict[str, Column], c: Contraction, limits: Limits) -> Column:
    """In the time of two vector multiply-adds, on all compute units together."""
    rows = x["tile_lines"] * x["tile_rows"]
    if limits.registers:
        step = np.maximum(np.maximum(x["sums"], 1.25 * (rows + x["vectors"])) / 2, 4.5)
        step = step + 0.4 / np.minimum(x["unroll"], 4)
        in_place = 1 + 0.3 * (volume(c.depth) > 64)
    else:
        contiguous = (c.rows[-1].a == 1) | ((c.depth[-1].a == 1) & (x["unroll"] >= 3))
        loads = x["vectors"] + np.where(contiguous, ceil_div(rows, 4) * 1.5, rows)
        step = x["outputs"] / limits.lanes / 2 + loads / 2 + 1 / np.minimum(x["unroll"], 4)
        # Published Mali winners hold 64 bytes of sums: more costs occupancy, then spills.
        held = x["outputs"] * limits.itemsize + 4 * (x["tile_columns"] + rows) * np.sqrt(
            x["unroll"]
        )
        step = step * (1 + np.maximum(held - 128, 0) / (160 if limits.mali else 640))
        if limits.mali and limits.mali.family is Family.MIDGARD:
            step = step * np.maximum(1, limits.lanes / x["tile_columns"])
            if limits.mali.mesa:  # its 8 registers spill at any unrolling
                step = step * np.sqrt(x["unroll"])
        in_place = 1.05
    tiles = volume(c.batch) * x["items_x"] * x["items_y"]
    cycles = tiles * (volume(c.depth) * step + 12 + 2 * x["sums"])
    if not c.constant:
        copy = c.products / volume(c.rows) / limits.lanes * (3 if c.can_read_in_place else 12)
        cycles = np.where(x["pack"], cycles + copy + 20_000, cycles * in_place)
    return cycles / limits.threads


def describe(config: Config, rows: str, columns: str) -> str:
    lines = f"{config['tile_lines']} x " if config["tile_lines"] > 1 else ""
    return (
        f"each work-item computes {lines}{config['tile_rows']} {rows} x "
        f"{config['tile_columns']} {columns}, unrolled {config['unroll']} deep; the vector "
        f"operand is {'packed' if config['pack'] else 'read in place'}"
        + bounds.describe_group(config)
    )


def emit(
    builder: ProgramBuilder,
    stem: str,
    c: Contraction,
    limits: Limits,
    config: Config,
    a: Tensor,
    b: Tensor,
    epilogue: Epilogue,
) -> None:
    height, length, width = (config[f"tile_{axis}"] for axis in ("lines", "rows", "columns"))
    lanes, packed = contraction.vector_lanes(width, limits.lanes), bool(config["pack"])
    if packed:
        c, b = contraction.pack(builder, c, b, limits.numerics, width, lanes)
    outer, lines, rows = _axes(c)
    counts = [volume(outer), ceil_div(lines.extent, height), ceil_div(rows.extent, length)]
    extents = [math.prod(counts), ceil_div(c.columns.extent, width)]
    order = -1 if _columns_first(c) else 1
    load_lanes = 1 if limits.registers else limits.lanes  # a CPU broadcasts from memory for free
    offsets = [row * rows.a for row in range(length)]

    with builder.kernel(stem, limits.dtype, 2 * c.products) as k:
        for *indices, batch in k.grid(
            *extents[::order], volume(c.batch), group=bounds.group_of(config)
        ):
            row_tile, panel_number = indices[::order]
            image, line_tile, run_tile = k.unravel(row_tile, counts)
            # A last tile moves back so that every load is in bounds, and stores only what is new.
            line = _start(k, line_tile, height, lines.extent)
            row = _start(k, run_tile, length, rows.extent)
            column = k.let(panel_number * width)
            here = Offsets().at(k, c.batch, batch).at(k, outer, image)
            here = here.moved(lines, line).moved(rows, row).moved(c.columns, column)
            base, index = k.let(here.a), k.let(here.out)
            runs = [RowRun(base + n * lines.a, offsets) for n in range(height)]
            biases = [here.bias + n * rows.bias for n in range(length if rows.bias else 1)]
            panel = Panel(b, k.let(here.b), packed)
            tile = Tile(k, limits.microkernel, height * length, min(width, c.columns.extent), lanes)
            for valid in contraction.panel_cases(k, column, width, c.columns.extent):
                tile.valid = valid
                tile.begin(epilogue, biases, c.columns.bias)
                tile.accumulate(a, runs, panel, c.depth, config["unroll"], load_lanes)
                for new in contraction.panel_cases(k, run_tile * length, length, rows.extent):
                    for n in range(height):
                        is_shared = n < -lines.extent % height
                        with k.when(line_tile < counts[1] - 1 if is_shared else True):
                            first = index + (n * lines.out + (length - new) * rows.out)
                            tile.finish(
                                epilogue, c, first, here.bias, range((n + 1) * length)[-new:]
                            )


def _start(k: KernelWriter, number: Expr, size: int, extent: int) -> Expr:
    return k.let(number * size if extent % size == 0 else k.min(number * size, extent - size))
