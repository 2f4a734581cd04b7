"""Attention over a cache in OpenCL. A work-group takes a few queries through the keys, a chunk at
a time, and rescales its sums as the largest score grows. A single token needs no other launch."""

import math
from typing import Any

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.opencl.groups import GroupWriter
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.functions import exp, maximum
from remote_tune.expressions.nodes import Expr, Node, cast, constant, select, splat
from remote_tune.schedules import bounds, gpu_cost
from remote_tune.schedules.bounds import ceil_div
from remote_tune.schedules.caches.tokens import Tokens, emit_append
from remote_tune.schedules.contraction.tiled import add_prior
from remote_tune.schedules.gpu_cost import Work
from remote_tune.schedules.limits import Limits
from remote_tune.schedules.template import Template, Tensors
from remote_tune.schedules.templates.attention import start_of
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Workload
from remote_tune.workloads.cached_attention import CachedAttention

MOST_ROWS = 4  # their scores make one vector
PARTS = 4  # neighbouring work-items share each key, so that they read whole cache lines
KEYS = 2  # that a work-item scores at once. With more, Mesa spills
LOWEST = -1e30  # not infinite, so that a chunk in which a query sees no key gives no NaN


def _whole(rows: Any) -> Any:
    """The lanes of a vector that holds so many rows."""
    return rows + (rows == 3)


class CachedGroups(Template):
    name = "cached_groups"
    has_rivals = False

    def applies(self, workload: Workload, limits: Limits) -> bool:
        return isinstance(workload, CachedAttention) and limits.backend.has_groups

    def space(self, it: CachedAttention, limits: Limits) -> Space:
        rows, space, vectors = it.query[1] * it.group, Space(), it.width // math.gcd(it.width, 4)
        space.knob("tile_rows", range(1, min(rows, MOST_ROWS) + 1))
        bounds.bound_tiles(space, limits, {"tile_rows": rows})
        space.knob("chunk", {min(n, it.cache) for n in (64, 128, 256, 512, 1024)})
        space.knob("splits", [1, 2, 4, 8])
        bounds.add_cooperating_groups(space, limits)
        space.bound(
            "local memory fits",
            "the queries, a chunk's weights and the partial sums wait there",
            lambda tile_rows, chunk, splits, group: (
                4 * _whole(tile_rows) * ((PARTS + 1) * (chunk + KEYS) + splits + group)
                + 4 * it.width * (1 + tile_rows * (1 + splits))
                <= limits.backend.local_memory_bytes
            ),
        )
        x, parts = space.columns, math.gcd(vectors, PARTS)
        height, keys = x["tile_rows"], max(it.most_seen - it.query[1] // 2, 1)
        x["groups"] = it.key[0] * it.key[2] * ceil_div(rows, height)
        near = gpu_cost.load(limits, 16, 1)
        far = gpu_cost.load(limits, 16, ceil_div(gpu_cost.generation(limits).warp, parts))
        phases = (
            (keys, Work(80) + (far + near * (height / KEYS) + Work(4 * height)) * vectors),
            (x["splits"] * vectors, (near * 2 + Work(4 * height + 6)) * (keys / x["splits"])),
        )
        combining = near * (x["group"] * np.ceil(keys / x["chunk"]))
        nbytes = sum(tensor.nbytes for tensor in it.tensors)
        work = gpu_cost.shared(limits, x, phases) + combining
        x["cycles"] = gpu_cost.time(limits, x, x["groups"], work, nbytes)
        add_prior(space, it, limits)
        return space

    def describe(self, it: CachedAttention, limits: Limits, config: Config) -> str:
        return (
            f"a work-group of {config['group_x']} takes {config['tile_rows']} queries through "
            f"{config['chunk']} keys at a time, and weighs the values in {config['splits']} part(s)"
        )

    def emit(
        self,
        builder: ProgramBuilder,
        it: CachedAttention,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        if it.query[1] > 1:
            emit_append(builder, it, limits, tensors)
        (batches, live, *_), heads = tensors["output"].extents, it.key[2]
        tiles = ceil_div(live * it.group, config["tile_rows"])
        with builder.group_kernel(self.name, "float32", it.flops) as k:
            for number, head in k.groups(config["group_x"], tiles, batches * heads):
                tokens = Tokens(k, it, limits, tensors)
                _Group(k, it, config, tensors, tokens, (head // heads, head % heads, number)).emit()


class _Group:
    def __init__(
        self,
        k: GroupWriter,
        it: CachedAttention,
        config: Config,
        tensors: Tensors,
        tokens: Tokens,
        task: tuple[Expr, Expr, Expr],
    ) -> None:
        self._k, self._it, self._tensors, self._tokens = k, it, tensors, tokens
        self._height, self._chunk, self._splits = (
            config[x] for x in ("tile_rows", "chunk", "splits")
        )
        self._batch, self._head, self._number = task
        self._lanes, self._row_lanes = math.gcd(it.width, 4), _whole(self._height)
        self._vectors = it.width // self._lanes
        self._queries = k.local("queries", self._height * it.width)
        self._weights = k.local("weights", self._chunk * self._row_lanes)
        self._sums = k.local("sums", self._splits * self._height * it.width)
        self._totals = k.local("totals", self._splits * self._row_lanes)

    def _place(self, n: Expr) -> list[Expr]:
        """A row's batch, token and head. Rows past the last repeat it."""
        group = self._it.group
        row = self._k.min(self._number * self._height + n, self._it.query[1] * group - 1)
        return [self._batch, row // group, self._head * group + row % group]

    def emit(self) -> None:
        k, tokens, is_token = self._k, self._tokens, self._it.query[1] == 1
        for item in k.shared(self._height * tokens.pieces):
            n, piece = k.unravel(item, [self._height, tokens.pieces])
            tokens.store_query(self._place(n), piece, self._queries, n)
        start, count = tokens.seen(self._place(0)[1], self._place(self._height - 1)[1])
        self._begin(is_token)
        top = k.register(self._own_scores() if is_token else k.constant(LOWEST, self._row_lanes))
        count = k.max(count - is_token, 0)
        for chunk in k.range(ceil_div(count, self._chunk)):
            first, size = (
                start + chunk * self._chunk,
                k.min(count - chunk * self._chunk, self._chunk),
            )
            highest = self._score(first, size, top.value)
            for n in k.shared(size):
                score = k.load(self._weights, n * self._row_lanes, self._row_lanes)
                k.store(self._weights, n * self._row_lanes, exp(score - highest))
            k.barrier()
            self._weigh(first, size, k.let(exp(top.value - highest)))
            k.assign(top, highest)
            k.barrier()
        self._finish()

    def _begin(self, is_token: bool) -> None:
        """A single token's own value starts the sums, so no group waits for another's store."""
        k, value, lanes = self._k, self._tensors["value"], self._lanes
        for item in k.shared(self._splits * self._vectors):
            split, vector = k.unravel(item, [self._splits, self._vectors])
            first = k.constant(0, lanes)
            if is_token:
                own = k.load(
                    value, start_of(value, [self._batch, 0, self._head, vector * lanes]), lanes
                )
                first = k.let(select(split < 1, own, first))
            for n in range(self._height):
                k.store(self._sums, self._sum_at(split, n, vector), first)
        for split in k.shared(self._splits):
            total = constant(select(k.all(is_token, split < 1), 1.0, 0.0, "float32"), "float32")
            k.store(self._totals, split * self._row_lanes, splat(total, self._row_lanes))
        k.barrier()

    def _own_scores(self) -> Node:
        k, tokens, key = self._k, self._tokens, self._k.local("key", self._it.width)
        for piece in k.shared(tokens.pieces):
            for start, vector in tokens.piece("key", [self._batch, 0, self._head], piece):
                k.store(key, start, vector)
            with k.when(self._number < 1):
                tokens.append(self._batch, 0, self._head, piece)
        k.barrier()
        return k.let(tokens.capped(*self._dots(key, [0], 0, 1)))

    def _dots(self, keys: Tensor, starts: list[Expr], part: Expr, parts: int) -> list[Node]:
        """For each of some keys, every row's product with it, over one part of their vectors."""
        k, lanes = self._k, self._lanes
        sums = [k.zeros(self._height, 1) for _ in starts]
        for step in k.range(self._vectors // parts):
            at = (step * parts + part) * lanes
            rows = range(self._height)
            queries = [k.load(self._queries, n * self._it.width + at, lanes) for n in rows]
            for start, registers in zip(starts, sums, strict=True):
                key = k.load(keys, start + at, lanes)
                for query, own in zip(queries, registers, strict=True):
                    for n in range(lanes):
                        k.assign(own, k.shuffle([query], [n]) * k.shuffle([key], [n]) + own.value)
        return [self._joined([x.value for x in registers]) for registers in sums]

    def _joined(self, rows: list[Node]) -> Node:
        return self._k.shuffle(rows, [min(n, self._height - 1) for n in range(self._row_lanes)])

    def _score(self, first: Expr, size: Expr, top: Node) -> Node:
        """Store a chunk's scores. Returns each row's largest so far."""
        k, keys, highest = self._k, self._tensors["key_cache"], self._k.register(top)
        parts, lanes = math.gcd(self._vectors, PARTS), self._row_lanes
        pitch, stride = self._chunk + -self._chunk % KEYS, k.let(ceil_div(size, KEYS))
        partial = k.local("partial", parts * pitch * lanes)
        for item in k.shared(stride * parts):
            own, part = [n * stride + item // parts for n in range(KEYS)], item % parts
            places = ([self._batch, self._head, first + k.min(n, size - 1)] for n in own)
            sums = self._dots(keys, [start_of(keys, x) for x in places], part, parts)
            for n, vector in zip(own, sums, strict=True):
                k.store(partial, (part * pitch + k.min(n, pitch - 1)) * lanes, vector)
        k.barrier()
        for n in k.shared(size):
            total = sum(k.load(partial, (part * pitch + n) * lanes, lanes) for part in range(parts))
            total = k.let(self._tokens.capped(k.let(total)))
            scores = [k.shuffle([total], [row]) for row in range(self._height)]
            place = constant(cast(first + n, "int32"), "int32")
            seen = (self._tokens.sees(self._place(row)[1], place) for row in range(self._height))
            masked = k.let(
                self._joined([select(x, y, -math.inf) for x, y in zip(seen, scores, strict=True)])
            )
            k.store(self._weights, n * self._row_lanes, masked)
            k.assign(highest, maximum(highest.value, masked))
        return k.combined("max", highest)

    def _weigh(self, first: Expr, size: Expr, kept: Node) -> None:
        k, values, lanes, splits = self._k, self._tensors["value_cache"], self._lanes, self._splits
        for item in k.shared(splits * self._vectors):
            split, vector = k.unravel(item, [splits, self._vectors])
            places = [self._sum_at(split, n, vector) for n in range(self._height)]
            sums = [
                k.register(k.load(self._sums, x, lanes) * k.shuffle([kept], [n] * lanes))
                for n, x in enumerate(places)
            ]
            (total,) = k.zeros(1, self._row_lanes)
            for step in k.range(k.max(size - split + splits - 1, 0) // splits):
                n = step * splits + split
                shares = k.load(self._weights, n * self._row_lanes, self._row_lanes)
                value = k.load(
                    values,
                    start_of(values, [self._batch, self._head, first + n, vector * lanes]),
                    lanes,
                )
                k.assign(total, total.value + shares)
                for row, own in enumerate(sums):
                    k.assign(own, k.shuffle([shares], [row] * lanes) * value + own.value)
            for place, own in zip(places, sums, strict=True):
                k.store(self._sums, place, own.value)
            with k.when(vector < 1):
                before = k.load(self._totals, split * self._row_lanes, self._row_lanes)
                k.store(self._totals, split * self._row_lanes, before * kept + total.value)

    def _finish(self) -> None:
        k, output, lanes = self._k, self._tensors["output"], self._lanes
        rows = k.min(self._it.query[1] * self._it.group - self._number * self._height, self._height)
        for item in k.shared(rows * self._vectors):
            n, vector = k.unravel(item, [self._height, self._vectors])
            parts = range(self._splits)
            total = sum(k.load(self._totals, split * self._row_lanes + n) for split in parts)
            sums = sum(k.load(self._sums, self._sum_at(split, n, vector), lanes) for split in parts)
            k.store(output, start_of(output, [*self._place(n), vector * lanes]), sums / total)

    def _sum_at(self, split: Expr, row: Expr, vector: Expr) -> Expr:
        return (split * self._height + row) * self._it.width + vector * self._lanes
