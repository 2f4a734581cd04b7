"""Formulas worked out with NumPy, on the host: for constants, and for packing weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from remote_tune.expressions.formulas import Formula
from remote_tune.expressions.functions import ELEMENTARY, is_float
from remote_tune.expressions.nodes import INDEX, Node
from remote_tune.expressions.requantizing import plainly
from remote_tune.expressions.rewriting import walk

Array = NDArray[Any]
Contents = Callable[[Any], Array]

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.replace("a", "arc", name[0] == "a"), np.nan) for name in ELEMENTARY},
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "quotient": np.floor_divide,
    "remainder": np.remainder,
    "pow": np.power,
    "exact_div": np.divide,
    "exact_sqrt": np.sqrt,
    "fence": np.positive,
    "select": np.where,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "round": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, x + np.sign(x) / 2, np.rint(x)),
    "div": lambda a, b: a / b if is_float(a.dtype.name) else (a - np.fmod(a, b)) // b,
}


def evaluate(formula: Formula, contents: Contents) -> Array:
    """A formula's values. `contents` gives the array of each tensor that is read."""
    if view := formula.as_view():
        flat = np.ascontiguousarray(contents(view.source), view.source.dtype).reshape(-1)
        strides = [stride * flat.itemsize for stride in view.strides]
        shown = np.lib.stride_tricks.as_strided(flat[view.offset :], formula.shape, strides)
        return np.asarray(shown, order="C")
    with np.errstate(all="ignore"):
        values = _Evaluation(formula, contents).of(formula.body)
    leading = values.ndim - len(formula.shape)
    return np.asarray(np.broadcast_to(values[(0,) * leading], formula.shape), order="C")


class _Evaluation:
    """Each variable has an axis of its own, counted from the last, and NumPy broadcasts."""

    def __init__(self, formula: Formula, contents: Contents) -> None:
        bound = dict.fromkeys(x for node in formula.reductions for x in node.args[1:])
        variables = [*bound, *formula.axes]
        self._axes = {x: n - len(variables) for n, x in enumerate(variables)}
        self._contents = contents
        self._done: dict[Node, Array] = {}

    def of(self, node: Node) -> Array:
        for part in walk(node, skipping=self._done.__contains__):
            dtype = np.int64 if part.dtype == INDEX else part.dtype
            self._done[part] = np.asarray(self._work_out(part)).astype(dtype, copy=False)
        return self._done[node]

    def _work_out(self, node: Node) -> Any:
        op, args = node.op, [self._done[arg] for arg in node.args]
        if op == "const":
            return np.array(node.value, np.int64 if node.dtype == INDEX else node.dtype)
        if op == "var":
            return np.arange(node.high + 1).reshape(-1, *[1] * (-1 - self._axes[node]))
        if op == "sum":
            return sum((x * f for x, f in zip(args, node.value[0], strict=True)), node.value[1])
        if op in ("floordiv", "mod"):
            return args[0] // node.value if op == "floordiv" else args[0] % node.value
        if op == "read":
            source = np.asarray(self._contents(node.value)).reshape(node.value.shape)
            return source[*(x.clip(0, n - 1) for x, n in zip(args, source.shape, strict=True))]
        if op == "size":
            return self._contents(node.value).clip(node.low, node.high)
        if op == "reduce":
            body = np.broadcast_arrays(*args)[0]
            axes = tuple(self._axes[index] for index in node.args[1:])
            return _FUNCTIONS[node.value].reduce(body, axes, keepdims=True)  # type: ignore[attr-defined]
        if op == "requantize":
            return self.of(plainly(node))
        if op == "bitcast":
            return args[0].view(node.dtype)
        return args[0] if op == "cast" else _FUNCTIONS[op](*args)


def exact_float16(values: Array) -> Array | None:
    """The values in float16, or None if that would change any."""
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16, order="C")
    return halves if np.array_equal(halves, values) else None
