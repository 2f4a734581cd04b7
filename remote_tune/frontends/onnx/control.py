"""Control flow, which is written out: a graph has no loops, and holds both of two branches."""

import operator

from remote_tune.errors import option
from remote_tune.frontends.onnx.calls import VARIES, Call, Item, converts
from remote_tune.frontends.request import NotConstant
from remote_tune.graph.building import GraphBuilder, Unsupported
from remote_tune.graph.layers import TunedLayer
from remote_tune.graph.operations import Value
from remote_tune.graph.operators import shapes
from remote_tune.graph.operators.branches import either, only_if

MAX_STEPS = 1024


@converts("If")
def if_(g: GraphBuilder, call: Call) -> list[Item]:
    condition = shapes.reshape(g, call[0], ())
    branches = call.need("else_branch"), call.need("then_branch")
    if condition.data is not None:
        return call.run(branches[bool(condition.data)], [])
    results, tests = [], (g.map(operator.invert, condition), condition)
    flags, first = [g.cast(x, "int32") for x in tests[::-1]], len(g.operations)
    try:
        for body, is_taken in zip(branches, tests, strict=True):
            with only_if(g, is_taken):
                results.append([*map(tensor_of, call.run(body, []))])
        is_costly = any(isinstance(x, TunedLayer) for x in g.operations[first:])
        pairs = zip(*results, strict=True)
        return [either(g, condition, b, a, flags if is_costly else ()) for a, b in pairs]
    except Unsupported as error:
        cure = f"unless {option('fix')} makes that a constant"
        raise NotConstant(f"{error}, and its condition {VARIES}, {cure}") from None


def tensor_of(item: Item) -> Value:
    if not isinstance(item, Value):
        raise Unsupported("its body gives a sequence where a tensor is due")
    return item


def _refuse_long(steps: int) -> None:
    if steps > MAX_STEPS:
        raise Unsupported(f"it has over {MAX_STEPS} steps")


@converts("Loop")
def loop(g: GraphBuilder, call: Call) -> list[Item]:
    body, limit, first = call.need("body"), call.known(0, "M"), call.known(1, "cond")
    state = [call.item(n) for n in range(2, len(call.inputs))]
    goes_on = g.constant(True if first is None else first)
    steps: list[list[Value]] = []
    # ONNX's text ignores the body's condition where there is no first one. ONNX Runtime obeys it.
    while (limit is None or len(steps) < limit.item()) and goes_on.data:
        _refuse_long(len(steps) + 1)
        condition, *results = call.run(body, [g.constant(len(steps), "int64"), goes_on, *state])
        goes_on, state = tensor_of(condition), results[: len(state)]
        if goes_on.data is None:
            raise NotConstant(f"its condition {VARIES}")
        steps.append([*map(tensor_of, results[len(state) :])])
    return [*state, *(shapes.stack(g, column, 0) for column in zip(*steps, strict=True))]


@converts("Scan")
def scan(g: GraphBuilder, call: Call) -> list[Item]:
    if call.opset >= 9:
        return _scanned(g, call, call.tensors(), "scan_input_directions")
    tensors = call.tensors(1)  # opset 8 has a batch before every other axis
    batches = [
        _scanned(g, call, [shapes.gather(g, x, g.constant(n), 0) for x in tensors], "directions")
        for n in range(tensors[0].shape[0])
    ]
    return [shapes.stack(g, [*map(tensor_of, column)], 0) for column in zip(*batches, strict=True)]


def _scanned(g: GraphBuilder, call: Call, tensors: list[Value], directions: str) -> list[Item]:
    body, count = call.need("body"), call.need("num_scan_inputs")
    state: list[Item] = list(tensors[:-count])
    axes, backwards = (call.get(name) or [0] * count for name in ("scan_input_axes", directions))
    scanned = list(zip(tensors[-count:], axes, backwards, strict=True))
    (length,) = {x.shape[axis] for x, axis, _ in scanned}
    _refuse_long(length)
    steps = []
    for n in range(length):
        parts = [shapes.gather(g, x, g.constant(~n if back else n), a) for x, a, back in scanned]
        results = call.run(body, [*state, *parts])
        state = results[: len(state)]
        steps.append([*map(tensor_of, results[len(state) :])])
    columns = list(zip(*steps, strict=True))
    axes, backwards = (
        call.get(f"scan_output_{name}") or [0] * len(columns) for name in ("axes", "directions")
    )
    outputs = zip(columns, axes, backwards, strict=True)
    return [*state, *(shapes.stack(g, x[:: -1 if back else 1], axis) for x, axis, back in outputs)]
