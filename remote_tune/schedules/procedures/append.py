"""New elements join a tensor in place, after those that it has."""

import math

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.formulas import index_in
from remote_tune.graph.procedures import Append
from remote_tune.schedules.limits import Limits


def emit(
    builder: ProgramBuilder,
    limits: Limits,
    terms: Append,
    new: Tensor,
    place: Tensor,
    whole: Tensor,
) -> None:
    axis = terms.axis
    outer, size, inner = (
        math.prod(new.shape[:axis]),
        new.shape[axis],
        math.prod(new.shape[axis + 1 :]),
    )
    lanes, room = math.gcd(inner, limits.lanes), whole.shape[axis]
    with builder.kernel("append", "float32", new.size) as k:
        for vector, step, row in k.grid(inner // lanes, new.extents[axis], outer):
            at = index_in(k.load(place, 0, 1, "int32"), room + 1) + step
            with k.when(at < room):  # or the run fails
                values = k.load(new, (row * size + step) * inner + vector * lanes, lanes, new.dtype)
                k.store(whole, (row * room + at) * inner + vector * lanes, values)
