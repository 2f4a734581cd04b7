"""A formula whose reductions a work-group shares: a norm, a softmax, a global pool.

Neighbouring work-items read neighbouring terms. They combine their results, and then share the row.
"""

import math
from collections.abc import Sequence

from remote_tune.compiler.lanes import Vectoriser, is_contiguous, lane
from remote_tune.compiler.opencl.groups import GroupWriter
from remote_tune.expressions import addressing, rewriting
from remote_tune.expressions.formulas import identity, unmasked
from remote_tune.expressions.nodes import Expr, Node, apply, constant, splat
from remote_tune.schedules import gpu_cost
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.loop_nest import Nest
from remote_tune.schedules.staged_reductions import MAX_TERMS, MIN_SHARED_TERMS

SIZES = (16, 32, 64)
TASKS_A_TERM = 4  # with more tasks, combining takes longer than one work-item takes for its terms
SCATTERED_TERMS = 256  # in a row so long, work-items that each had their own would share no line


def group_size(nest: Nest, limits: Limits, wanted: int) -> int:
    """The items that should share each task, or 0 if each should have its own."""
    reductions = _outermost(nest.body, frozenset(nest.shared))
    terms = max((math.prod(x.high + 1 for x in node.args[1:]) for node in reductions), default=0)
    most = min(limits.max_group, limits.backend.max_item_sizes[0])
    if terms < MIN_SHARED_TERMS:
        return 0
    if wanted:
        return min(wanted, most)
    own, lanes = gpu_cost.generation(limits), _lanes(nest) if nest.along in nest.shared else 1
    tasks, full = math.prod(x.high + 1 for x in nest.shared) // lanes, own.threads * limits.threads
    is_scattered = lanes == 1 and terms >= SCATTERED_TERMS and own.warp >= SIZES[0]
    is_scattered = is_scattered and any(is_contiguous(x.args[0], x.args[-1]) for x in reductions)
    row = math.prod(x.high + 1 for x in nest.row)
    is_idle = tasks * own.caution < min(full, TASKS_A_TERM * terms)
    if not is_idle and not is_scattered and max(terms, row) <= MAX_TERMS:
        return 0
    larger = [n for n in SIZES if tasks * n <= 2 * full and n * n <= terms * lanes]
    return min(max([SIZES[0], *larger]), most)


def emit(k: GroupWriter, nest: Nest, size: int) -> None:
    lanes = _lanes(nest)
    steps = {nest.along: lanes}
    tasks, row = (
        [ceil_div(nest.count(axis), steps.get(axis, 1)) for axis in axes]
        for axes in (nest.shared, nest.row)
    )

    def placed(axes: list[Node], number: Expr, extents: list[Expr]) -> dict[Node, Expr]:
        digits = zip(axes, k.unravel(number, extents), strict=True)
        return {x: n * lanes + lane(lanes) if x is nest.along else n for x, n in digits}

    for (task,) in k.groups(size, math.prod(tasks)):
        values = placed([*nest.shared], task, tasks)
        body, place = (rewriting.substitute(x, values) for x in (nest.body, nest.place))
        body, own = constant(body, nest.body.dtype), lanes if nest.along in nest.shared else 1
        code = reduced_together(k, body, nest.row, nest.width, own)
        for number in k.interleaved(math.prod(row)):
            here = placed([*nest.row], number, row)
            value, target = (rewriting.substitute(x, here) for x in (body, place))
            nest.store(k, code.inside(), value, target, lanes)


def reduced_together(
    k: GroupWriter, body: Node, row: Sequence[Node], width: int, lanes: int = 1
) -> Vectoriser:
    """Work out all that is the same along a task's row. The task itself is `lanes` wide."""
    code = Vectoriser(k, width)
    for node in _outermost(body, body.variables - set(row)):
        own = lanes if lane(lanes) in node.variables else 1
        code.known[node] = _reduced(k, code, node, own, width)
    code.hoist(body, row)
    return code


def _lanes(nest: Nest) -> int:
    """Vectors have no narrower rest, since a barrier may not stand in a branch."""
    return math.gcd(nest.lanes, nest.along.high + 1) if nest.along is not None else 1


def _outermost(body: Node, known: frozenset[Node]) -> list[Node]:
    """The reductions that are the same for a whole task, each after those that it reads."""
    return [x for x in rewriting.walk(body) if x.op == "reduce" and x.variables <= known]


def _reduced(k: GroupWriter, code: Vectoriser, node: Node, lanes: int, width: int) -> Node:
    kind, ((body,), indices) = node.value, addressing.merged(node.args[:1], node.args[1:])
    code.hoist(body, indices)
    is_across = lanes == 1 and is_contiguous(body, indices[-1])
    run = math.gcd(width, indices[-1].high + 1) if is_across else 1
    counts = unmasked(kind, body, indices)[1]
    *outer, last = (counts.get(index, index.high + 1) for index in indices)
    extents, own = (
        [*outer, ceil_div(last, run)],
        k.register(splat(identity(kind, node.dtype), lanes * run)),
    )
    for number in k.interleaved(math.prod(extents)):
        *place, vector = k.unravel(number, extents)
        steps = dict(zip(indices, [*place, vector * run + lane(run)], strict=True))
        term = code.inside().vector(rewriting.substitute(body, steps), node.dtype, own.lanes)
        k.assign(own, apply(kind, own.value, term))
    return k.combined(kind, k.register(k.folded(kind, own.value)) if run > 1 else own)
