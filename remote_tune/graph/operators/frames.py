"""A camera's frame to a model's input."""

import numpy as np

from remote_tune.expressions.formulas import clamp, is_inside
from remote_tune.expressions.nodes import Expr, apply, select
from remote_tune.graph.building import GraphBuilder
from remote_tune.graph.operations import Value
from remote_tune.graph.procedures import FrameConversion
from remote_tune.images.preprocessing import BORDER, ImageInput


def convert(g: GraphBuilder, data: Value, target: ImageInput) -> Value:
    """The border and any rounding are a formula, which joins the first layer's own padding."""
    placement, channels = target.frame_placement, target.channels
    (width, height), (left, top) = map(min, target.size, placement.resized), placement.offset
    shape = (channels, height, width) if target.is_planar else (height, width, channels)
    (shown,) = g.procedure(FrameConversion(target), [data], [(shape, "float32")])
    factors, addends = target.normalization
    border = g.constant(BORDER * np.array(factors) + addends, "float32")

    def element(*i: Expr) -> Expr:
        channel, y, x = i[-3:] if target.is_planar else (i[-1], *i[-3:-1])
        y, x = y - max(top, 0), x - max(left, 0)
        own = shown.at(channel, y, x) if target.is_planar else shown.at(y, x, channel)
        value = select(is_inside((y, x), (height, width)), own, border.at(channel))
        if not target.is_float:
            limits = np.iinfo(target.dtype)
            value = clamp(apply("rint", value), limits.min, limits.max)
        return value.astype(target.dtype)

    return g.compute(target.shape, element)
