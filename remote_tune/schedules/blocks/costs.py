"""Rough cycles of a product with block-quantised weights. They choose the first trials."""

from typing import Any

import numpy as np

from remote_tune.schedules import bounds, gpu_cost
from remote_tune.schedules.blocks.dots import Dot
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.contraction import cpu_cost
from remote_tune.schedules.gpu_cost import Work
from remote_tune.schedules.limits import Limits
from remote_tune.workloads.blocks import PANEL, BlockMatmul

Columns = dict[str, Any]

FINISHING = 4  # instructions that scale an accumulator's block, and add it
TO_FLOAT, TO_NIBBLES = 4, 1.5  # instructions that make one operand of a word
SPILLING = 0.06  # of the time, for each register too many
UNPREFETCHED, OF_ONE_STREAM = 1.05, 1.02
WOVEN_ROWS, WOVEN_WORDS = 4, 7  # and the registers that they take, with their pointers


def _counts(workload: BlockMatmul, dot: Dot | None) -> tuple[float, float]:
    """For a block of a vector of columns: the instructions that unpack it, and those for a row."""
    it = workload.format
    if dot is None:
        return TO_FLOAT * it.block, it.block
    operands = it.block / 4 * (2 if dot.widen and it.bits == 8 else 1)
    return TO_NIBBLES * operands, operands * dot.cost + FINISHING


def _nbytes(workload: BlockMatmul) -> int:
    return sum(tensor.nbytes for tensor in workload.tensors)


def cpu_cycles(
    x: Columns, workload: BlockMatmul, limits: Limits, dot: Dot | None, lanes: int
) -> Any:
    (unpacking, each), it = _counts(workload, dot), workload.format
    height, vectors = x["tile_rows"], x["tile_columns"] // lanes
    tiles, operands = ceil_div(workload.rows, height), it.block / (4 if dot else 1)
    sums, is_by_lane = height * vectors, limits.arch != "x86_64"
    loads = operands * (height / (4 if is_by_lane else 1) + vectors * np.where(x["unpack"], 1, 0.5))
    products = vectors * (height * each + unpacking * np.where(x["unpack"], 1.5 / tiles, 1))
    chain = operands * (1 if dot and dot.widen else 2 if dot else cpu_cost.LATENCY)
    block = np.maximum(np.maximum(products, cpu_cost.LOAD_COST * loads) / cpu_cost.UNITS, chain)
    block = block + cpu_cost.LOAD_ISSUE * loads
    # A block's integer sums need registers beside the floats, though those can wait in memory.
    held = sums * (1 if dot is None else max(dot.narrow_lanes / 2, 1) + (1 if is_by_lane else 0.4))
    held = (
        held
        + vectors * np.where(x["unpack"], 1, 2 if dot else 4)
        + (height if is_by_lane else 1)
        + 2
    )
    block = block * (1 + SPILLING * np.maximum(held - limits.registers, 0))
    panels = ceil_div(workload.b[1], x["tile_columns"])
    arithmetic = panels * tiles * block * it.blocks(workload.depth)
    memory = _nbytes(workload) / cpu_cost.OF_COLD_WEIGHTS * np.where(x["prefetch"], 1, UNPREFETCHED)
    memory = memory * np.where(x["tile_columns"] == PANEL, 1, OF_ONE_STREAM)
    share = ceil_div(panels, limits.threads) / panels
    return (arithmetic * (1 + 0.02 * x["prefetch"] * (1 - x["unpack"])) + memory) * share


def is_woven(limits: Limits, dot: Dot | None, height: Any) -> Any:
    """Whether a GPU's tile loads a word of each of its rows at once. It then holds fewer."""
    return (height == WOVEN_ROWS) & (limits.backend.is_gpu and dot is not None)


def _block_work(
    workload: BlockMatmul, limits: Limits, dot: Dot | None, rows: Any, lanes: Any, across: Any
) -> Work:
    """One work-item's block. Its warp spans `across` items of neighbouring columns."""
    (unpacking, each), it = _counts(workload, dot), workload.format
    down = ceil_div(gpu_cost.generation(limits).warp, across)
    weights = gpu_cost.load(limits, 4 * lanes, gpu_cost.lines(across, 4 * lanes))
    row = gpu_cost.load(limits, 16, down) * (it.block / (16 if dot else 4))
    row += gpu_cost.load(limits, 4, down) * (2 if dot else 0)
    woven = gpu_cost.load(limits, 16, down) * (it.block / 4 + 2)
    is_one = is_woven(limits, dot, rows)
    return (
        Work(lanes * (unpacking + rows * each))
        + weights * (it.block / it.per_word + 1)
        + row * np.where(is_one, 0, rows)
        + woven * is_one
    )


def tile_cycles(x: Columns, workload: BlockMatmul, limits: Limits, dot: Dot | None) -> Any:
    height, lanes, blocks = (
        x["tile_rows"],
        x["tile_columns"],
        workload.format.blocks(workload.depth),
    )
    if not limits.backend.is_gpu:
        unpacking, each = _counts(workload, dot)
        items = x["items_x"] * x["items_y"] / limits.threads / x["busy"]
        return (
            items
            * blocks
            * (unpacking + height * each)
            / bounds.group_appeal(x["group"], x["group_x"], x["group_y"])
        )
    block = _block_work(workload, limits, dot, height, lanes, gpu_cost.warp_sides(limits, x)[0])
    work = Work(gpu_cost.START + 8 * x["outputs"]) + block * blocks
    words = x["outputs"] * (2 if dot else 1)
    operands = np.where(is_woven(limits, dot, height), WOVEN_WORDS, lanes + 4 * height + 8)
    x["held"] = words + 2 * lanes + operands + lanes * bool(workload.format.zero_points)
    time = gpu_cost.time(limits, x, x["groups"], work, _nbytes(workload))
    return time * gpu_cost.crowding(limits, words, x["held"])


def group_cycles(x: Columns, workload: BlockMatmul, limits: Limits, dot: Dot | None) -> Any:
    it, lanes, splits = workload.format, x["tile_columns"], x["splits"]
    blocks, vectors = it.blocks(workload.depth), x["group_columns"] // lanes
    across = np.minimum(vectors, gpu_cost.generation(limits).warp)
    block = _block_work(workload, limits, dot, 1, lanes, across)
    rounding = Work(12 * it.block) + gpu_cost.load(limits, 16, 16) * (it.block / 2)
    phases = (
        (blocks, rounding * (workload.activations == "int8")),
        (splits * vectors, Work(30) + block * ceil_div(blocks, splits)),
        (x["group_columns"], Work(30) + gpu_cost.load(limits, 4, 1) * splits),
    )
    work = gpu_cost.shared(limits, x, phases)
    time = gpu_cost.time(limits, x, x["groups"], work, _nbytes(workload))
    return time * gpu_cost.generation(limits).caution
