"""A model in half precision, but for what would overflow or drown in it."""

import dataclasses

import numpy as np

from remote_tune.models.layers import Layer, TunedLayer
from remote_tune.workloads.base import Operator

MAX_HALF_TERMS = 1024  # in a longer sum, a half's 11 bits lose the later terms
LARGEST_HALF = float(np.finfo(np.float16).max)


def halved(layer: Layer, summed: str) -> Layer:
    """Formulas and attention go on computing in float32: a norm or a softmax needs the range."""
    if not isinstance(layer, TunedLayer) or not isinstance(layer.workload, Operator):
        return layer
    workload, constants = layer.workload, (x.data for x in layer.operands.values())
    if workload.dtype != "float32" or layer.has_whole_weights:
        return layer
    if any(max(x.max(), -x.min()) > LARGEST_HALF for x in constants if x is not None):
        return layer
    summed = "float32" if summed and workload.depth > MAX_HALF_TERMS else summed
    workload = dataclasses.replace(workload, dtype="float16", sum=summed)
    return dataclasses.replace(layer, workload=workload)
