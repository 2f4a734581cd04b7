"""A run's new tokens: their places, their rotary turn, and how they join the cache."""

import math
from collections.abc import Iterator, Sequence

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.formulas import index_in
from remote_tune.expressions.functions import tanh
from remote_tune.expressions.nodes import Expr, Node
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Tensors
from remote_tune.schedules.templates.attention import start_of
from remote_tune.workloads.cached_attention import CachedAttention


class Tokens:
    """A row is a token with one head of a group. A head is `pieces` pairs of vectors."""

    def __init__(
        self, k: KernelWriter, workload: CachedAttention, limits: Limits, tensors: Tensors
    ) -> None:
        self._k, self._workload, self._tensors = k, workload, tensors
        self.lanes, self.pieces = piece_lanes(workload, limits), piece_count(workload, limits)
        self._first = k.let(
            index_in(k.load(tensors["position"], 0, 1, "int32"), workload.cache + 1)
        )
        self._count = tensors["output"].extents[1]

    def place(self, token: Expr) -> Expr:
        return self._first + token

    def seen(self, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """The first key that a run of tokens sees, and how many. No other need hold a number."""
        k, window = self._k, self._workload.window
        end = k.min(self.place(k.min(last + 1, self._count)), self._workload.cache)
        start = k.max(self.place(first) + 1 - window, 0) if window else 0
        return start, k.max(end - start, 0)

    def sees(self, token: Expr, keys: Node) -> Expr:
        """Whether a token attends to the keys at some places, which are int32."""
        ages, window = self.place(token).astype("int32") - keys, self._workload.window
        return (ages >= 0) & (ages < window) if window else ages >= 0

    def capped(self, score: Node) -> Expr:
        cap = self._workload.softcap
        return tanh(score * (1 / cap)) * cap if cap else score

    def piece(self, name: str, place: Sequence[Expr], number: Expr) -> Iterator[tuple[Expr, Node]]:
        """Two vectors of the head at a batch, token and head, each with its start in the width."""
        k, it, lanes, x = self._k, self._workload, self.lanes, self._tensors[name]
        half, start = 0 if name == "value" else it.rotary // 2, start_of(x, [*place])
        for is_turned in k.cases(number * lanes < half):
            is_apart = is_turned and not it.interleaved
            starts = (
                (number * lanes, number * lanes + half)
                if is_apart
                else (2 * number * lanes, (2 * number + 1) * lanes)
            )
            pair = [k.load(x, start + n, lanes) for n in starts]
            yield from zip(
                starts, self._turned(pair, place[1], number) if is_turned else pair, strict=True
            )

    def _turned(self, pair: list[Node], token: Expr, number: Expr) -> list[Node]:
        k, lanes, (places, half) = self._k, self.lanes, self._tensors["cos"].shape
        index = k.min(self.place(token), places - 1) * half + number * lanes
        cos, sin = (k.load(self._tensors[name], index, lanes) for name in ("cos", "sin"))
        if self._workload.interleaved:
            pair = [k.let(k.shuffle(pair, range(n, 2 * lanes, 2))) for n in (0, 1)]
        pair = [k.let(pair[0] * cos - pair[1] * sin), k.let(pair[1] * cos + pair[0] * sin)]
        picks = [n // 2 + n % 2 * lanes for n in range(2 * lanes)]
        woven = [k.shuffle(pair, picks[n : n + lanes]) for n in (0, lanes)]
        return woven if self._workload.interleaved else pair

    def store_query(self, place: Sequence[Expr], number: Expr, target: Tensor, row: Expr) -> None:
        """Store a piece of a query, turned and scaled, in a row of a kernel's own memory."""
        for start, vector in self.piece("query", place, number):
            self._k.store(
                target, row * self._workload.width + start, vector * self._workload.factor
            )

    def append(self, batch: Expr, token: Expr, head: Expr, number: Expr) -> None:
        """A run that overfills the cache fails, and must write nothing past it."""
        with self._k.when(self.place(token) < self._workload.cache):
            for name in ("key", "value"):
                cache = self._tensors[f"{name}_cache"]
                first = start_of(cache, [batch, head, self.place(token)])
                for start, vector in self.piece(name, [batch, token, head], number):
                    self._k.store(cache, first + start, vector)


def piece_lanes(workload: CachedAttention, limits: Limits) -> int:
    return math.gcd(limits.lanes if limits.cpu else 4, workload.rotary // 2, workload.width // 2)


def piece_count(workload: CachedAttention, limits: Limits) -> int:
    return workload.width // 2 // piece_lanes(workload, limits)


def emit_append(
    builder: ProgramBuilder, workload: CachedAttention, limits: Limits, tensors: Tensors
) -> None:
    (batches, count, *_), heads = tensors["output"].extents, workload.key[2]
    with builder.kernel("append", "float32", 8 * math.prod(workload.key)) as k:
        for number, row, batch in k.grid(piece_count(workload, limits), count * heads, batches):
            Tokens(k, workload, limits, tensors).append(batch, row // heads, row % heads, number)
