"""A decent, bounded schedule for any operator that has no template. It loads TVM."""

import contextlib
import math
from typing import Any

import tvm
from tvm import s_tir, tirx

from remote_tune.protocol.devices import Kind
from remote_tune.schedules.limits import Limits

MIN_PARALLEL_STEPS = 1 << 13  # below this, waking the other threads costs more than it saves


def schedule(function: Any, limits: Limits) -> Any:
    """On OpenCL, a work-item computes one output or one vector of them, in a group of any size."""
    # Scheduling can change a function in place, and the model's reference needs it as it is.
    copy = tvm.ir.load_json(tvm.ir.save_json(function))
    plan = s_tir.Schedule(copy.with_attr("global_symbol", "main"), error_render_level="none")
    if not isinstance(function.body, s_tir.SBlockRealize):
        return function  # already a plain loop nest
    root = plan.get_sblock("root")
    for block in plan.get_child_blocks(root):
        with contextlib.suppress(s_tir.ScheduleError):  # outputs and sums stay
            plan.compute_inline(block)
    for block in plan.get_child_blocks(root):
        _schedule_block(plan, block, limits)
    return plan.mod["main"]


def _schedule_block(plan: Any, block: Any, limits: Limits) -> None:
    loops = list(plan.get_loops(block))
    kinds = [axis.iter_type for axis in plan.get(block).iter_vars]
    if len(kinds) != len(loops) or not set(kinds) <= {
        tirx.IterVar.DataPar,
        tirx.IterVar.CommReduce,
    }:
        kinds = [tirx.IterVar.Ordered] * len(loops)
    spatial = [x for x, kind in zip(loops, kinds, strict=True) if kind == tirx.IterVar.DataPar]
    inner = [x for x, kind in zip(loops, kinds, strict=True) if kind != tirx.IterVar.DataPar]
    if not spatial:
        if limits.kind is Kind.OPENCL:
            plan.bind(plan.add_unit_loop(loops[0] if loops else block), "blockIdx.x")
        return

    def extent(loop: Any) -> int:
        return int(plan.get(loop).extent)

    steps = math.prod(map(extent, loops))
    # A CPU gains from whole vectors of channels. A GPU has work-items to spare.
    most = 4 * limits.lanes if limits.registers else 1
    width = math.gcd(extent(spatial[-1]), most)
    lanes = []
    if width >= 4:
        spatial[-1], last = plan.split(spatial[-1], [None, width])
        lanes = [last]
    plan.reorder(*spatial, *inner, *lanes)
    if limits.kind is Kind.OPENCL:
        plan.bind(plan.fuse(*spatial), "blockIdx.x")
    elif limits.threads > 1 and steps >= MIN_PARALLEL_STEPS:
        count = next(
            (
                n
                for n in range(1, len(spatial))
                if math.prod(map(extent, spatial[:n])) >= 8 * limits.threads
            ),
            len(spatial),
        )
        plan.parallel(plan.fuse(*spatial[:count]))
    if lanes and limits.kind is Kind.CPU:
        plan.vectorize(lanes[0])
    if inner and plan.get(block).init is not None:
        plan.decompose_reduction(block, inner[0])
