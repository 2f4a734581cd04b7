"""ONNX Runtime's attention for decoders, over a cache of keys and values."""

from collections.abc import Sequence

from remote_tune.errors import UsageError
from remote_tune.expressions.formulas import Extent, upper
from remote_tune.expressions.nodes import apply, bounds, cast, constant
from remote_tune.expressions.sizes import Size, most
from remote_tune.frontends.onnx.calls import Call, converts
from remote_tune.graph.building import GraphBuilder, Unsupported, at_least, element, same_size
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import counts, shapes
from remote_tune.workloads.cached_attention import CACHES, CachedAttention

MISFIT = "its mask must be as long as the cache and the new tokens together"


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(g: GraphBuilder, call: Call) -> list[Value]:
    call.choice("smooth_softmax", (-1, 0))
    call.choice("qk_output", (0,))
    operands = _heads(g, call)
    batch, tokens, heads, width = operands["key"].shape
    pasts = {
        name: x for name, n in zip(CACHES.values(), (3, 4), strict=True) if (x := call.optional(n))
    }
    position, length = _places(g, call, tokens, list(pasts.values()))
    shape = batch, heads, length, width
    for past in pasts.values():
        for own, wanted in zip(shapes.replaced(past.shape, 2, length), shape, strict=True):
            same_size(own, wanted, "its cache does not have the batch, heads and width of its keys")
    tables = _tables(g, call, position + tokens)
    operands |= {name: x for name, x in pasts.items() if 0 not in x.shape} | tables
    operands["position"] = g.compute((), lambda: constant(cast(position, "int32"), "int32"))
    try:
        workload = CachedAttention(
            upper(operands["query"].shape),
            upper(operands["key"].shape),
            bounds(length)[1],
            max(call.get("local_window_size", -1), 0),
            2 * tables["cos"].shape[1] if tables else 0,
            bool(call.get("rotary_interleaved") and tables),
            call.get("scale", 0.0),
            call.get("softcap", 0.0),
        )
    except UsageError as error:
        raise Unsupported(str(error)) from None
    output = g.value(operands["query"].shape, call[0].dtype)
    updates = {name: g.value(shape, call[0].dtype) for name in CACHES.values()}
    g.operations.append(TunedLayer((g.origin,), output, workload, operands, updates=updates))
    g.grown |= {updates[name]: past for name, past in pasts.items() if past.shape[2] == position}
    g.steps |= {tokens} if pasts else set()
    return [shapes.reshape(g, output, (batch, tokens, -1)), *updates.values()]


def _heads(g: GraphBuilder, call: Call) -> dict[str, Value]:
    """Split the queries, keys and values, which may come side by side, into their heads."""
    heads, parts = [call.need("num_heads"), *[call.need("kv_num_heads")] * 2], [call[0]]
    if call.optional(1) is None:
        width = parts[0].shape[2] // sum(heads)
        parts = shapes.split(g, parts[0], 2, [count * width for count in heads])
    else:
        parts += [
            counts.counted(g, x, (*_same(x.shape[:2], call[0].shape), x.shape[2]))
            for x in (call[1], call[2])
        ]
    if parts[1].shape != parts[2].shape:
        raise Unsupported("its keys and its values differ in shape")
    apart = (
        shapes.reshape(g, x, (*x.shape[:2], n, x.shape[2] // n))
        for x, n in zip(parts, heads, strict=True)
    )
    return dict(zip(("query", *CACHES), apart, strict=True))


def _same(own: Sequence[Extent], wanted: Sequence[Extent]) -> Sequence[Extent]:
    for pair in zip(own, wanted, strict=False):
        same_size(*pair, "its keys are not for the same tokens as its queries")
    return wanted[: len(own)]


def _places(
    g: GraphBuilder, call: Call, tokens: Extent, pasts: Sequence[Value]
) -> tuple[Extent, Extent]:
    """Find the first new token's place, and the length of the cache that it gives."""
    if len({x.shape[2] for x in pasts}) > 1 or len(pasts) == 1:
        raise Unsupported("its caches of keys and of values differ in length")
    past, lasts = pasts[0].shape[2] if pasts else 0, call[5]
    (total,) = counts.lengths(g, call[6], past + tokens)
    total = at_least(total, 1, MISFIT)
    problem = "a mask with padding, or lengths that are not all the same"
    g.refuse_if(lasts.shape, lambda *i: apply("ne", element(lasts, i) + 1, total), problem)
    g.full_masks.append(lasts)
    if not pasts or (isinstance(past, Size) and g.kept.issuperset(pasts)):
        same_size(total, past + tokens, MISFIT)
        return past, past + tokens
    # The caller may keep a cache with room to spare.
    position = at_least(total - tokens, 0, MISFIT)
    at_least(past - position, 0, MISFIT)
    return position, most(total, past)


def _tables(g: GraphBuilder, call: Call, end: Extent) -> dict[str, Value]:
    """The rotary tables, as far as any run reads them."""
    if not call.get("do_rotary"):
        call.accept(7, 8)
        return {}
    cos, sin = call[7], call[8]
    if cos.rank != 2 or cos.shape != sin.shape:
        raise Unsupported("its cosines and sines are not two tables of one shape")
    at_least(cos.shape[0] - end, 0, f"its rotary tables end at {cos.shape[0]} tokens")
    rows = bounds(end)[1]
    for x in (x for x in (cos, sin) if (x, rows) not in g.first_rows):
        g.first_rows[x, rows] = shapes.take(g, x, {0: slice(0, rows)})
    return {"cos": g.first_rows[cos, rows], "sin": g.first_rows[sin, rows]}
