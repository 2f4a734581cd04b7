"""Attention on a CPU with nothing packed. Vectors run along a head's width in both products."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.formulas import Formula, read
from remote_tune.expressions.functions import exp, maximum
from remote_tune.expressions.nodes import Expr, Node, cast, constant, select, splat
from remote_tune.schedules import bounds, loops
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.caches.tokens import Tokens, emit_append
from remote_tune.schedules.contraction import LINE_BYTES, cpu_cost
from remote_tune.schedules.contraction.tiled import add_prior
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.schedules.templates.attention import row_of, softmax_of, start_of
from remote_tune.search.space import Config, Space
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.base import Workload
from remote_tune.workloads.cached_attention import CachedAttention

KEYS = 4  # at a time, whose sums fold into one vector
FOLDING, SOFTMAX = 11, 20  # instructions: for a row of a tile; for a vector of scores
MOST_PLAIN_ROWS = 16  # with more queries, packing pays
PREFETCHED_ROWS = 16


def _space(workload: Any, limits: Limits, heads: int, rows: int, keys: int, width: int) -> Space:
    lanes, space = math.gcd(limits.lanes, width), Space()
    space.knob("tile_rows", range(1, min(rows, 6) + 1))
    space.knob("tile_vectors", bounds.divisors(width // lanes, 8))
    space.bound(
        f"fits {limits.registers} registers",
        "the accumulators of either product, and their operands, must stay in registers",
        lambda tile_rows, tile_vectors: (
            tile_rows * (np.maximum(tile_vectors, KEYS) + 1) < limits.registers
        ),
    )
    space.knob("prefetch", [0, 1])
    x = space.columns
    height, vectors = x["tile_rows"], x["tile_vectors"]
    scoring = width / lanes * cpu_cost.step_cycles(height, np.array(KEYS), np.array(4))
    weighing = width / lanes / vectors * cpu_cost.step_cycles(height, vectors, np.array(1))
    each = (scoring + height * FOLDING / 2) / KEYS + weighing + height * SOFTMAX / 2 / lanes
    each = each * np.where(x["prefetch"] == (rows <= MOST_PLAIN_ROWS), 1, 1.02)
    x["cycles"] = keys * each * ceil_div(heads * ceil_div(rows, height), limits.threads)
    add_prior(space, workload, limits)
    return space


class _InPlace(Template):
    def describe(self, workload: Any, limits: Limits, config: Config) -> str:
        return (
            f"{config['tile_rows']} queries at a time, weighing {config['tile_vectors']} vectors "
            f"of the values{'; prefetched' if config['prefetch'] else ''}"
        )


class CachedRows(_InPlace):
    name = "cached_rows"
    has_rivals = False

    def applies(self, workload: Workload, limits: Limits) -> bool:
        return isinstance(workload, CachedAttention) and not limits.backend.has_groups

    def space(self, it: CachedAttention, limits: Limits) -> Space:
        heads, rows = it.key[0] * it.key[2], it.query[1] * it.group
        return _space(it, limits, heads, rows, it.most_seen, it.width)

    def emit(
        self,
        builder: ProgramBuilder,
        it: CachedAttention,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        emit_append(builder, it, limits, tensors)
        output, height, rows = tensors["output"], config["tile_rows"], it.query[1] * it.group
        (batches, live, *_), keys, values = (
            output.extents,
            tensors["key_cache"],
            tensors["value_cache"],
        )
        with builder.kernel(self.name, "float32", it.flops) as k:
            tile = _Tile(k, limits, config, it.width, min(it.most_seen + height, it.cache))
            for number, head, batch in k.grid(
                ceil_div(live * it.group, height), it.key[2], batches
            ):
                tokens, first = (
                    Tokens(k, it, limits, tensors),
                    k.min(number * height, rows - height),
                )

                def place(
                    n: Expr, first: Expr = first, head: Expr = head, batch: Expr = batch
                ) -> list[Expr]:
                    return [
                        batch,
                        (first + n) // it.group,
                        head * it.group + (first + n) % it.group,
                    ]

                for n in k.range(height):
                    for piece in k.range(tokens.pieces):
                        tokens.store_query(place(n), piece, tile.queries, n)
                start, count = tokens.seen(place(0)[1], place(height - 1)[1])
                tile.score(keys, start_of(keys, [batch, head, start]), count)
                totals = k.private("totals", height)
                for n in k.range(height):
                    k.store(
                        totals, n, 1 / _exponentials(k, tokens, tile, n, place(n)[1], start, count)
                    )
                origin = start_of(values, [batch, head, start])
                for n, column, sums in tile.weigh(tile.scores, values, origin, count):
                    k.store(output, start_of(output, [*place(n), column]), sums * k.load(totals, n))


def _exponentials(
    k: KernelWriter, tokens: Tokens, tile: "_Tile", row: Expr, token: Expr, start: Expr, count: Expr
) -> Node:
    """Replace a row's scores by its weights, before they are divided. Returns their sum."""
    lanes, first = tile.softmax_lanes, row * tile.pitch
    top, (total,) = k.register(k.constant(-math.inf, lanes)), k.zeros(1, lanes)
    for step in k.range(ceil_div(count, lanes)):
        keys = constant(tuple(range(lanes)), "int32", lanes) + cast(start + step * lanes, "int32")
        score = tokens.capped(k.load(tile.scores, first + step * lanes, lanes))
        score = k.let(select(tokens.sees(token, keys), score, -math.inf))
        k.store(tile.scores, first + step * lanes, score)
        k.assign(top, maximum(top.value, score))
    highest = k.let(k.folded("max", top.value))
    for step in k.range(ceil_div(count, lanes)):
        weight = k.let(exp(k.load(tile.scores, first + step * lanes, lanes) - highest))
        k.store(tile.scores, first + step * lanes, weight)
        k.assign(total, total.value + weight)
    return k.folded("add", total.value)


class FewQueries(_InPlace):
    """For plain attention with too few queries to pay for packing, as in a decoder's step."""

    name = "few_queries"

    def applies(self, workload: Workload, limits: Limits) -> bool:
        if not isinstance(workload, Attention) or limits.backend.has_groups:
            return False
        return workload.query[-2] <= MOST_PLAIN_ROWS and workload.key == workload.value

    def space(self, it: Attention, limits: Limits) -> Space:
        *heads, rows, width = it.query
        return _space(it, limits, math.prod(heads), rows, it.key[-2], width)

    def emit(
        self,
        builder: ProgramBuilder,
        it: Attention,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        (rows, keys), height, width = it.scores_shape[-2:], config["tile_rows"], it.key[-1]
        (formula, sums), output = softmax_of(it, tensors), tensors["output"]
        query, key, value = (
            _along_width(builder, limits, tensors[x]) for x in ("query", "key", "value")
        )
        *heads, live, _ = output.extents
        with builder.kernel(self.name, "float32", it.flops) as k:
            tile = _Tile(k, limits, config, width, keys)
            scores, weights = (
                x.viewed((height, keys), (tile.pitch, 1)).counted((height, own.extents[-2]))
                for x, own in ((tile.scores, key), (k.private("weights", tile.scores.size), value))
            )
            for number, head in k.grid(ceil_div(live, height), math.prod(heads)):
                place, first = k.unravel(head, heads), k.min(number * height, rows - height)
                for n, step in k.nest([height, width // tile.lanes]):
                    own = k.load(
                        query, start_of(query, [*place, first + n, step * tile.lanes]), tile.lanes
                    )
                    k.store(tile.queries, n * width + step * tile.lanes, own)
                tile.score(key, start_of(key, place), key.extents[-2])
                for n in k.range(height):
                    row = row_of(formula, sums, [*place, first + n], scores, n)
                    loops.emit_row(k, limits, row, weights, n * tile.pitch)
                for n, column, total in tile.weigh(
                    weights, value, start_of(value, place), value.extents[-2]
                ):
                    k.store(output, start_of(output, [*place, first + n, column]), total)


def _along_width(builder: ProgramBuilder, limits: Limits, x: Tensor) -> Tensor:
    """The tensor itself, unless its last axis is strided, or has a count."""
    if x.strides[-1] == 1 and x.extents[-1] == x.shape[-1]:
        return x
    target = builder.scratch("dense", x.shape, x.dtype).counted((*x.extents[:-1], x.shape[-1]))
    formula = Formula.of(x.shape, lambda *i: select(i[-1] < x.extents[-1], read(x, i), 0))
    loops.emit(builder, limits, "dense", formula, target)
    return target


class _Tile:
    def __init__(self, k: KernelWriter, limits: Limits, config: Config, width: int, keys: int):
        self._k, self._config, self._width, self._height = k, config, width, config["tile_rows"]
        self.lanes, self.softmax_lanes = math.gcd(limits.lanes, width), 2 * limits.lanes
        self.pitch = keys + -keys % self.softmax_lanes
        self.queries = k.private("queries", self._height * width)
        self.scores = k.private("scores", self._height * self.pitch)

    def score(self, keys: Tensor, start: Expr, count: Expr) -> None:
        k, lanes, pitch = self._k, self.lanes, keys.strides[-2]
        for number in k.range(ceil_div(count, KEYS)):
            firsts = [start + k.min(number * KEYS + n, count - 1) * pitch for n in range(KEYS)]
            sums = [k.zeros(KEYS, lanes) for _ in range(self._height)]
            unroll = max(bounds.divisors(self._width // lanes, 8 if self._height < 4 else 4))
            for run in k.range(self._width // lanes // unroll):
                for step in range(unroll):
                    at = (run * unroll + step) * lanes
                    queries = [
                        k.load(self.queries, n * self._width + at, lanes)
                        for n in range(self._height)
                    ]
                    for n, first in enumerate(firsts):
                        key = self._loaded(keys, first + at, step * lanes)
                        for row, query in zip(sums, queries, strict=True):
                            k.assign(row[n], query * key + row[n].value)
            for n, row in enumerate(sums):
                k.store(
                    self.scores,
                    n * self.pitch + number * KEYS,
                    self._folded([x.value for x in row]),
                )

    def _loaded(self, x: Tensor, index: Expr, column: int) -> Node:
        if self._config["prefetch"] and column * np.dtype(x.dtype).itemsize % LINE_BYTES == 0:
            self._k.prefetch(x, index + PREFETCHED_ROWS * x.strides[-2])
        return self._k.load(x, index, self.lanes)

    def _folded(self, vectors: list[Node]) -> Node:
        """The sums of four vectors. Neighbours are added within fours, which is one instruction."""
        k, lanes = self._k, self.lanes
        if lanes < KEYS:
            return k.shuffle([k.folded("add", x) for x in vectors], range(KEYS))
        while len(vectors) > 1:
            evens = [at + n % 2 * 2 + n // 2 * lanes for at in range(0, lanes, 4) for n in range(4)]
            pairs = ([k.let(a), k.let(b)] for a, b in zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [k.shuffle(x, evens) + k.shuffle(x, [n + 1 for n in evens]) for x in pairs]
        (total,) = vectors
        while (half := total.lanes // 2) >= KEYS:
            total = k.let(total)
            total = k.shuffle([total], range(half)) + k.shuffle([total], range(half, 2 * half))
        return total

    def weigh(
        self, weights: Tensor, values: Tensor, start: Expr, count: Expr
    ) -> Iterator[tuple[int, Expr, Node]]:
        """Yields each vector of the result, with its row and its column."""
        k, lanes, vectors = self._k, self.lanes, self._config["tile_vectors"]
        for run in k.range(self._width // lanes // vectors):
            sums, first = (
                [k.zeros(vectors, lanes) for _ in range(self._height)],
                run * vectors * lanes,
            )
            for key in k.range(count):
                shares = [
                    splat(k.load(weights, n * self.pitch + key), lanes) for n in range(self._height)
                ]
                for n in range(vectors):
                    value = self._loaded(
                        values, start + key * values.strides[-2] + first + n * lanes, n * lanes
                    )
                    for row, share in zip(sums, shares, strict=True):
                        k.assign(row[n], share * value + row[n].value)
            for number, row in enumerate(sums):
                yield from ((number, first + n * lanes, x.value) for n, x in enumerate(row))
