"""Weights that float16 holds exactly are stored so, where reading them is what takes the time.

Many models are trained in float16, and published in float32. The arithmetic stays float32.
"""

import math
from dataclasses import replace

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.arrays import exact_float16
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.model import Model
from remote_tune.graph.operations import Value
from remote_tune.schedules.limits import Target
from remote_tune.workloads.matmul import Matmul

MOST_ROWS = 8  # with more, a product waits for its arithmetic, to which widening would add
LEAST_BYTES = 4 << 20  # fewer may stay in a board's caches


def streamed_weights(model: Model, target: Target) -> set[str]:
    """Name the weights of products with few rows. Every entry point gets the same answer."""
    if not _widens_cheaply(target):
        return set()
    rows: dict[Value, int] = {}
    for layer in (model.whole or model).layers:
        if weights := weights_of(layer):
            own = math.prod(layer.outputs[0].shape[:-1])
            rows[weights] = max(own, rows.get(weights, 0))
    few = [x for x, count in rows.items() if count <= MOST_ROWS]
    return (
        {x.name for x in few} if sum(4 * math.prod(x.shape) for x in few) > LEAST_BYTES else set()
    )


def weights_of(layer: Layer) -> Value | None:
    """A float32 product's constant matrix."""
    if not isinstance(layer, TunedLayer) or not isinstance(it := layer.workload, Matmul):
        return None
    weights = layer.operands["b"]
    return weights if it.dtype == "float32" and it.constant and weights.data is not None else None


def narrowed_if_exact(builder: ProgramBuilder, weights: Tensor) -> Tensor:
    values = builder.values(weights)
    if exact_float16(values[..., :1]) is None or (halves := exact_float16(values)) is None:
        return weights
    return replace(builder.constant(weights.hint, halves), stays_narrow=True)


def _widens_cheaply(target: Target) -> bool:
    if cpu := target.device.cpu:
        return cpu.arch == "aarch64" or cpu.has("f16c")
    return "float16" in target.device.dtypes
