"""A choice that the data makes. Every branch is in the graph, and one's results are kept."""

import contextlib
from collections.abc import Iterator, Sequence

from remote_tune.expressions.formulas import Extent
from remote_tune.expressions.nodes import Expr, bounds, cast, constant, select
from remote_tune.expressions.sizes import most
from remote_tune.graph.building import GraphBuilder, Unsupported, element
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import counts


@contextlib.contextmanager
def only_if(g: GraphBuilder, is_taken: Value) -> Iterator[None]:
    """Build a branch. A bad index or size in it is an error only when it is taken."""
    failed, required, known = g.failed, dict(g.required), dict(g.counts)
    tested = set(g.tested)
    g.failed = None
    try:
        yield
    finally:
        own, g.failed, g.required, g.counts = g.failed, failed, required, known
        g.tested = tested
        if own:
            g.note_failure(g.map(lambda taken, x: select(taken, x, 0), is_taken, own))


def either(
    g: GraphBuilder, is_first: Value, a: Value, b: Value, flags: Sequence[Value] = ()
) -> Value:
    """Choose between two tensors by a scalar. Their sizes may differ.

    With their two `flags`, only the chosen one need be computed.
    """
    if (a.rank, a.dtype) != (b.rank, b.dtype):
        raise Unsupported("its branches' results differ in type, or in their number of axes")
    test = element(is_first, ())

    def size(first: Extent, second: Extent) -> Extent:
        if first == second:
            return first
        number = select(test, cast(first, "int32"), cast(second, "int32"))
        (own,) = counts.known_extents(g, g.compute((), lambda: number))
        low = min(bounds(first)[0], bounds(second)[0])
        return counts.count(g, number, most(first, second), low) if own is None else own

    def chosen(*i: Expr) -> Expr:
        first, second = (constant(0, x.dtype) if 0 in x.shape else element(x, i) for x in (a, b))
        if flags:
            second = select(flags[1].at() > 0, second, constant(0, b.dtype))
        return constant(select(flags[0].at() > 0 if flags else test, first, second), a.dtype)

    g.flags |= dict.fromkeys(flags)
    return a if a is b else g.compute([*map(size, a.shape, b.shape)], chosen, a.dtype)
