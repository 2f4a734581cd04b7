"""LSTM, RNN and SVDF. Each run starts from the reset state, unless that is an input."""

from collections.abc import Callable, Sequence

from remote_tune.expressions.functions import is_float, sigmoid
from remote_tune.models.building import Unsupported
from remote_tune.models.frontends.tflite.converters import Operator, converts
from remote_tune.models.operations import Value
from remote_tune.models.operators import products, recurrences, reductions, shapes
from remote_tune.models.operators.recurrences import Layer, Lstm


def _floats(op: Operator, n: int) -> Value:
    if not is_float(op.input(n).dtype):
        raise Unsupported("its input and state are quantised")
    op.ignore("asymmetricQuantizeInputs")  # we keep them in float
    return op.input(n)


def _sequence(op: Operator, n: int) -> Value:
    return _swapped(op, _floats(op, n))


def _swapped(op: Operator, x: Value) -> Value:
    """Between the file's order and one with time first."""
    return x if op.option("timeMajor") else shapes.transpose(op.g, x, [1, 0, 2])


def _weights(op: Operator, n: int, extra: int | None) -> Value:
    """A second input comes after the first's features."""
    parts = [op.real(n)] if extra is None else [op.real(n), op.real(extra)]
    return shapes.concatenate(op.g, parts, 1)


def _state(op: Operator, n: int, batch: int) -> Value | None:
    """None is the reset state, which suits a resized batch too."""
    state = op.input(n)
    is_reset = state.data is not None and not state.data.any()
    return None if is_reset else shapes.reshape(op.g, state, [batch, -1])


def _rnn(op: Operator, x: Value, first: int, extra: int | None = None, back: bool = False) -> Value:
    layer = Layer(_weights(op, first, extra), op.real(first + 1), op.real(first + 2), back)
    start = _state(op, first + 3, x.shape[1])
    every, last = recurrences.rnn(op.g, x, layer, start, op.activation())
    op.keep_state(first + 3, last)
    return every


def _lstm(
    op: Operator, x: Value, first: int, state: int, extra: int | None = None, back: bool = False
) -> Value:
    """The file's gates are input, forget, cell and output."""
    g, is_coupled = op.g, not op.has(first)

    def gates(part: Callable[[int], Value], order: Sequence[int], sign: int = -1) -> Value:
        """Without an input gate, it is 1 less the forget gate: the sigmoid of the opposite."""
        parts = [
            g.map(lambda v: v * sign, part(1)) if n == 0 and is_coupled else part(n) for n in order
        ]
        return shapes.concatenate(g, parts, 0)

    def stacked(start: int, order: Sequence[int] = (0, 3, 1, 2), sign: int = -1) -> Value:
        return gates(lambda n: op.real(start + n), order, sign)

    def optional(n: int) -> Value | None:
        return op.real(n) if op.has(n) else None

    weight = gates(lambda n: _weights(op, first + n, extra and extra + n), (0, 3, 1, 2))
    has_norms = len(op.node.inputs) == 24 and op.has(21)
    form = Lstm(
        (sigmoid, op.activation(), op.activation()),
        stacked(first + 8, (0, 2, 1)) if op.has(first + 9) else None,
        norms=stacked(20, sign=1) if has_norms else None,
        cell_clip=op.option("cellClip") or None,
        projection=optional(first + 15),
        projection_bias=optional(first + 16),
        projection_clip=op.option("projClip") or None,
    )
    layer = Layer(weight, stacked(first + 4), stacked(first + 11), back)
    starts = [_state(op, state + n, x.shape[1]) for n in (0, 1)]
    every, *lasts = recurrences.lstm(g, x, layer, starts[0], starts[1], form)
    for n, last in enumerate(lasts):
        op.keep_state(state + n, last)
    return every


@converts("RNN", "LSTM")
def step(op: Operator) -> Value:
    given = _floats(op, 0)
    x = shapes.reshape(op.g, given, [-1, *given.shape[-2:]])
    every = _rnn(op, x, 1) if op.node.name == "RNN" else _lstm(op, x, 1, 18)
    return shapes.reshape(op.g, every, [*given.shape[:-1], -1])


@converts("UNIDIRECTIONAL_SEQUENCE_RNN")
def rnn(op: Operator) -> Value:
    return _swapped(op, _rnn(op, _sequence(op, 0), 1))


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(op: Operator) -> Value:
    return _swapped(op, _lstm(op, _sequence(op, 0), 1, 18))


def _both_ways(
    op: Operator, second: int, has_weights: bool, run: Callable[[Value, bool], Value]
) -> list[Value]:
    """A second input joins the first if it has weights, and otherwise is what goes backwards."""
    given = [_sequence(op, n) for n in (0, second if op.has(second) else 0)]
    if has_weights:
        given = [shapes.concatenate(op.g, given, 2)] * 2
    results = [_swapped(op, run(x, back)) for x, back in zip(given, (False, True), strict=True)]
    return [shapes.concatenate(op.g, results, 2)] if op.option("mergeOutputs") else results


@converts("BIDIRECTIONAL_SEQUENCE_RNN")
def rnn_both_ways(op: Operator) -> list[Value]:
    def run(x: Value, back: bool) -> Value:
        return _rnn(op, x, 1 + 4 * back, 10 + back if op.has(10) else None, back)

    return _both_ways(op, 9, op.has(10), run)


@converts("BIDIRECTIONAL_SEQUENCE_LSTM")
def lstm_both_ways(op: Operator) -> list[Value]:
    def run(x: Value, back: bool) -> Value:
        return _lstm(
            op, x, 1 + 17 * back, 35 + 2 * back, 40 + 4 * back if op.has(41) else None, back
        )

    return _both_ways(op, 39, op.has(41), run)


@converts("SVDF")
def svdf(op: Operator) -> Value:
    """Each filter remembers its last few results, and weighs them by their age."""
    g, x, by_age = op.g, _floats(op, 0), op.real(2)
    batch, (filters, memory) = x.shape[0], by_age.shape
    newest = products.matmul(g, x, shapes.transpose(g, op.real(1), [1, 0]))
    state = _state(op, 4, batch) or shapes.broadcast(g, op.zero(), [batch, filters * memory])
    older = shapes.take(g, shapes.reshape(g, state, [batch, filters, memory]), {2: slice(1, None)})
    state = shapes.concatenate(g, [older, shapes.reshape(g, newest, [batch, filters, 1])], 2)
    op.keep_state(4, shapes.reshape(g, state, [batch, -1]))
    terms = g.map(lambda a, b: a * b, state, by_age)
    units = shapes.reshape(g, terms, [batch, -1, op.option("rank") * memory])
    y = reductions.reduce(g, "add", units, [2], False)
    return op.activated(g.map(lambda a, b: a + b, y, op.real(3)) if op.has(3) else y)
