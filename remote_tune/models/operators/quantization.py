"""Between real numbers and the whole numbers that stand for them: (whole - zero) * scale.

The scale and the zero point broadcast against the tensor.
"""

import numpy as np

from remote_tune.expressions.formulas import clamp
from remote_tune.expressions.nodes import Expr, Node, apply
from remote_tune.models.building import GraphBuilder
from remote_tune.models.operations import Value


def dequantize(g: GraphBuilder, x: Value, scale: Value, zero: Value) -> Value:
    def real(whole: Node, step: Node, origin: Node) -> Expr:
        return (whole.astype("int32") - origin.astype("int32")).astype(scale.dtype) * step

    return g.map(real, x, scale, zero)


def quantize(g: GraphBuilder, x: Value, scale: Value, zero: Value, rounding: str = "rint") -> Value:
    """To the zero point's type. `rint` sends ties to even, and `round` away from zero."""
    limits = np.iinfo(zero.dtype)

    def whole(real: Node, step: Node, origin: Node) -> Expr:
        steps = apply(rounding, real.astype("float32") / step.astype("float32"))
        return clamp(steps + origin.astype("float32"), limits.min, limits.max).astype(zero.dtype)

    return g.map(whole, x, scale, zero)
