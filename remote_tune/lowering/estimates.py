"""A rough cost of each layer on a board that is not there. It ranks models, and is no timing."""

import math

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.expressions.costs import operations
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.model import Model
from remote_tune.lowering.placement import Placement
from remote_tune.schedules import gpu_cost
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.contraction.cpu_cost import OF_COLD_WEIGHTS, UNITS
from remote_tune.schedules.limits import Limits, Target
from remote_tune.workloads.base import Workload


def layer_cycles(model: Model, target: Target) -> dict[Layer, float]:
    """Price each layer with its default schedule, in the unit of the schedules' own priors."""
    limits = Limits.of(target, "float32")
    places = Placement(ProgramBuilder(target.device, target.threads), model)
    products = {x: _product_cycles(x, target) for x in dict.fromkeys(model.workloads)}

    def cycles(layer: Layer) -> float:
        formula = getattr(layer, "formula", None)
        work = (operations(formula) if formula else 0) / (UNITS * limits.lanes)
        moved = sum(places[x].nbytes for x in (*layer.inputs, *layer.outputs) if x.data is None)
        if limits.backend.is_gpu:
            memory = gpu_cost.copy(limits, 0 if isinstance(layer, TunedLayer) else moved)
        else:
            memory = moved / OF_COLD_WEIGHTS / (2 if isinstance(layer, TunedLayer) else 1)
        own = products[layer.workload] if isinstance(layer, TunedLayer) else 0
        return own + (work + memory) / limits.threads

    return {layer: cycles(layer) for layer in model.layers if places.has_work(layer)}


def _product_cycles(workload: Workload, target: Target) -> float:
    table = Candidates(workload, target)
    return workload.flops / math.prod(
        (4, table.limits.lanes, table.limits.threads, float(table.prior.max()))
    )
