"""A decoder's attention: new keys and values join a cache, and each query looks back over it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Role
from remote_tune.workloads.attention import MAX_WIDTH
from remote_tune.workloads.base import (
    MAX_FLOPS,
    Array,
    Expected,
    Shape,
    Workload,
    check_size,
    largest,
    shape_text,
)

MAX_CACHE = 1 << 17  # a CPU's thread holds a few rows of scores
CACHES = {"key": "key_cache", "value": "value_cache"}


@dataclass(frozen=True)
class CachedAttention(Workload):
    """Shapes are batch, tokens, heads and width; a cache's are batch, heads, places and width.

    The first token is at `position`. Several heads of the query may share each head of the keys.
    """

    query: Shape
    key: Shape  # and the value's
    cache: int = 0  # its places; by default, the tokens
    window: int = 0  # how many keys a query sees, its own among them; 0 for all before it
    rotary: int = 0  # how much of the width of each query and key is turned by its place
    interleaved: bool = False  # whether neighbours are turned together, and not the two halves
    scale: float = 0.0  # of the scores; by default, 1 over the root of the width
    softcap: float = 0.0  # if not 0, a score becomes softcap * tanh(score / softcap)

    dtype = "float32"

    def __post_init__(self) -> None:
        query, key = self.query, self.key
        if len(query) != 4 or len(key) != 4 or (*query[:2], query[3]) != (*key[:2], key[3]):
            raise UsageError("query and key need the same batch and tokens, heads, and one width")
        if min(*query, *key) < 1 or query[2] % key[2]:
            raise UsageError("the query's heads must be a multiple of the key's")
        object.__setattr__(self, "cache", self.cache or query[1])
        if math.isclose(self.scale, self.width**-0.5, rel_tol=1e-7):
            object.__setattr__(self, "scale", 0.0)
        if not query[1] <= self.cache <= MAX_CACHE or self.width > MAX_WIDTH or self.width % 2:
            raise UsageError(
                f"a cache holds from its new tokens to {MAX_CACHE:,} keys, of an even width of at "
                f"most {MAX_WIDTH}"
            )
        if self.rotary % 2 or not 0 <= self.rotary <= self.width or self.window < 0:
            raise UsageError("rotary must be even and within the width, and window at least 0")
        if not math.isfinite(self.scale + self.softcap):
            raise UsageError("scale and softcap must be finite")
        for tensor in self.tensors:
            check_size(tensor)
        if self.flops > MAX_FLOPS:
            raise UsageError(f"that is over {MAX_FLOPS:.0e} operations: use a smaller shape")

    def __str__(self) -> str:
        own = ((x.name, getattr(self, x.name)) for x in fields(self)[2:])
        options = (f"{name}={'yes' if x is True else x}" for name, x in own if x)
        shapes = f"query={shape_text(self.query)} key={shape_text(self.key)}"
        return " ".join(["cached_attention", shapes, *options])

    def resized(self, shapes: Mapping[str, Shape]) -> "CachedAttention":
        return replace(self, query=shapes["query"], key=shapes["key"], cache=shapes["key_cache"][2])

    @property
    def width(self) -> int:
        return self.query[3]

    @property
    def group(self) -> int:
        """The query's heads for each of the key's."""
        return self.query[2] // self.key[2]

    @property
    def factor(self) -> float:
        return self.scale or self.width**-0.5

    @property
    def most_seen(self) -> int:
        return min(self.window or self.cache, self.cache)

    @property
    def output_shape(self) -> Shape:
        return self.query

    @property
    def flops(self) -> int:
        return 4 * math.prod(self.query) * self.most_seen

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        shapes = {"query": self.query, "key": self.key, "value": self.key}
        cache = (self.key[0], self.key[2], self.cache, self.width)
        tables = ("cos", "sin") if self.rotary else ()
        return (
            *(Buffer(name, self.dtype, shape, Role.INPUT) for name, shape in shapes.items()),
            Buffer("position", "int32", (), Role.INPUT),
            *(Buffer(x, self.dtype, (self.cache, self.rotary // 2), Role.CONSTANT) for x in tables),
            Buffer("output", self.dtype, self.query, Role.OUTPUT),
            *(Buffer(name, self.dtype, cache, Role.INOUT) for name in CACHES.values()),
        )

    def sample_inputs(self) -> dict[str, Array]:
        """The new tokens fill the cache, and the scores are far enough apart that a fault shows."""
        inputs, position = super().sample_inputs(), np.array(self.cache - self.query[1], np.int32)
        return inputs | {"query": inputs["query"] * np.float32(8), "position": position}

    def reference(self, inputs: Mapping[str, Array]) -> dict[str, Expected]:
        first, tokens = int(inputs["position"]), self.query[1]
        if not 0 <= first <= self.cache - tokens:
            raise UsageError(f"position must be from 0 to {self.cache - tokens}")
        places = first + np.arange(tokens)
        query, key, value = (inputs[x].astype(float).swapaxes(1, 2) for x in ("query", *CACHES))
        keys, values = (inputs[name].astype(float) for name in CACHES.values())
        keys[:, :, places], values[:, :, places] = self._turned(key, places, inputs), value
        query, ages = (
            self._turned(query, places, inputs),
            places[:, None] - np.arange(places[-1] + 1),
        )
        result, top = np.empty_like(query), 0.0
        for head in range(self.query[2]):
            own_keys, own_values = (
                x[:, head // self.group, : ages.shape[1]] for x in (keys, values)
            )
            scores = query[:, head] @ own_keys.swapaxes(1, 2) * self.factor
            scores = np.tanh(scores / self.softcap) * self.softcap if self.softcap else scores
            scores, top = (
                np.where((ages >= 0) & (ages < self.most_seen), scores, -np.inf),
                max(top, largest(scores)),
            )
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            result[:, head] = weights @ own_values / weights.sum(-1, keepdims=True)
        # A score's rounding error becomes its weight's relative error.
        steps = math.sqrt(self.most_seen) + math.sqrt(self.width) * (1 + top)
        epsilon = 4 * float(np.finfo(self.dtype).eps)
        atols = epsilon * steps * largest(values), epsilon * largest(key), 0.0
        arrays = (
            np.ascontiguousarray(x, self.dtype) for x in (result.swapaxes(1, 2), keys, values)
        )
        names = "output", *CACHES.values()
        return {
            x: Expected(y, atol, epsilon) for x, y, atol in zip(names, arrays, atols, strict=True)
        }

    def _turned(self, x: Array, places: Array, inputs: Mapping[str, Array]) -> Array:
        if not self.rotary:
            return x
        numbers, turned = np.arange(self.rotary), x.copy()
        first, second = (numbers[::2], numbers[1::2]) if self.interleaved else np.split(numbers, 2)
        cos, sin = inputs["cos"][places], inputs["sin"][places]
        turned[..., first] = x[..., first] * cos - x[..., second] * sin
        turned[..., second] = x[..., second] * cos + x[..., first] * sin
        return turned
