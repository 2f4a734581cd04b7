"""Where in memory each of a model's tensors lies.

A view shares its source's memory, and the parts of a concatenation are written straight into it,
wherever the layers on both sides can use the strides that this gives.
"""

import math
from collections.abc import Sequence

import numpy as np

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions import rewriting
from remote_tune.expressions.formulas import Formula, Shape, axes_of, dense_strides, read
from remote_tune.expressions.nodes import INDEX, Expr, Node, cast, constant, make, terms_of
from remote_tune.expressions.regions import Box
from remote_tune.graph.graph import Graph
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.model import Model
from remote_tune.graph.operations import Compute, Procedure, Value
from remote_tune.graph.passes.precision import overflows_float16
from remote_tune.lowering.moves import moved_whole, only_picks
from remote_tune.schedules.staging import narrowed
from remote_tune.schedules.template import Tensors
from remote_tune.schedules.templates.few_channels import MAX_CHANNELS
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.cached_attention import CACHES, CachedAttention
from remote_tune.workloads.conv2d import Conv2d

SINGLES = ("float16", "float32")
MAX_HALF_CONSTANT = 1e3


class Placement:
    def __init__(self, builder: ProgramBuilder, model: Model, is_dense: bool = False) -> None:
        self._is_dense, self._types = is_dense, dict[Value, str]()
        self._builder, self._graph = builder, Graph(model.layers, model.ends.results)
        self._tensors = {x: builder.declare(buffer) for x, buffer in model.ends.buffers.items()}
        for x in model.ends.next_states:  # as a view, one might lie in a state that is written
            self._tensors[x] = builder.scratch("next", x.shape, x.dtype)
        self._tensors |= {x: self._tensors[state] for x, state in model.ends.in_place.items()}
        self.written: dict[Layer, list[Box]] = {}  # the parts of a formula that are already there
        computes = [layer for layer in model.layers if isinstance(layer, Compute)]
        self.flags = list(model.imported.graph.flags)
        for scalar in (x for x in (*model.ends.scalars, *self.flags) if x not in self._tensors):
            self._tensors[scalar] = builder.scratch("size", (), scalar.dtype)
        for value in (x for layer in model.layers for x in layer.outputs):
            self._types[value] = self._stored(value)
        for layer in reversed(computes):
            self._gather_into(layer)
        for layer in computes:
            self._share(layer)

    def __getitem__(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = (
                self._builder.scratch("data", value.shape, self._types[value])
                if value.data is None
                else self._builder.constant("table", value.data)
            )
        return self._tensors[value].counted(self.counts(value))

    def counts(self, value: Value) -> list[Expr]:
        return [rewriting.rewrite(count, self._placed_size) for count in value.extents]

    def is_set(self, flag: Value) -> Expr:
        return make("size", INDEX, 1, (), self._tensors[flag].named("size"), 0, 1) > 0

    def _placed_size(self, node: Node) -> Node:
        if node.op != "size":
            return node
        return make(
            "size", INDEX, 1, (), self._tensors[node.value].named("size"), node.low, node.high
        )

    @property
    def has_strides(self) -> bool:
        """Whether `is_dense` would change anything."""
        return not all(tensor.is_dense for tensor in self._tensors.values())

    def has_work(self, layer: Layer) -> bool:
        if any(count == 0 for output in layer.outputs[:1] for count in output.extents):
            return False
        done = sum(math.prod(shape) for _, shape in self.written.get(layer, ()))
        return done < sum(math.prod(output.shape) for output in layer.outputs)

    def operands(self, layer: TunedLayer, summed: str) -> Tensors:
        values = {**layer.operands, **layer.updates, "output": layer.output}
        tensors = {name: self[value].named(name) for name, value in values.items()}
        if summed == "float16" and "bias" in tensors:
            tensors["bias"] = narrowed(self._builder, tensors["bias"], summed)
        if layer.formula is None or layer.sums is None:
            return Tensors(tensors)
        is_half = summed == "float16" and _is_safe_in_half(layer.formula)
        real = "float16" if is_half else "float32"
        dtype = real if layer.sums.dtype in SINGLES else layer.sums.dtype
        self._tensors[layer.sums] = Tensor.dense("sums", "sums", dtype, layer.sums.shape)
        return Tensors(tensors | {"sums": self[layer.sums]}, self.formula(layer.formula, real))

    def real_type(self, layer: Compute) -> str:
        """The type to compute in. Picking among float16 values rounds nothing."""
        types = {self[x].dtype for x in layer.inputs if x.dtype in SINGLES}
        has_it = self._builder.backend.is_gpu and "float16" in self._builder.device.dtypes
        return (
            "float16"
            if has_it and types == {"float16"} and only_picks(layer.formula)
            else "float32"
        )

    def formula(self, formula: Formula, real: str = "float32") -> Formula:
        """Make a formula read Tensors, and compute in one type: float16 has few functions."""

        def converted(node: Node, args: tuple[Node, ...]) -> Expr:
            wide = real if node.dtype in SINGLES else node.dtype
            if node.op == "read":
                return cast(read(self[node.value], args), wide)
            if node.op == "size":
                return self._placed_size(node)
            if node.op == "const":
                return constant(node.value, wide)
            if node.op == "reduce":
                return make("reduce", wide, 1, args, node.value)
            if node.op == "bitcast":
                bits = cast(args[0], node.args[0].dtype)
                return cast(make("bitcast", node.dtype, 1, (bits,), node.value), wide)
            if node.op == "cast":
                is_stored = node is formula.body and node.dtype == "float16"  # which rounds it
                is_rounded = _rounds_to_half(node) and not is_stored
                return cast(cast(args[0], "float16") if is_rounded else args[0], wide)
            return rewriting.rebuilt(node, args)

        new: dict[Node, Node] = {}
        for node in rewriting.walk(formula.body):
            new[node] = constant(converted(node, tuple(new[x] for x in node.args)), node.dtype)
        return formula.with_body(new[formula.body])

    def _stored(self, value: Value) -> str:
        """What a layer in half precision gives, or takes, is kept in half."""
        readers = self._graph.readers[value]
        views = (x.output for x in readers if isinstance(x, Compute) and x.formula.as_view())
        takers = [*readers, *(x for view in views for x in self._graph.readers[view])]
        ends = [self._graph.writers[value], *takers]
        if value.dtype != "float32" or any(isinstance(x, Procedure) for x in ends):
            return value.dtype
        if isinstance(ends[0], Compute) and only_picks(ends[0].formula):
            sources = [x for x in ends[0].inputs if x.dtype in SINGLES]
            if {self._type_of(x) for x in sources} == {"float16"}:
                return "float16"
        narrow = [x for x in ends if isinstance(x, TunedLayer) and x.workload.dtype == "float16"]
        others = (x.formula.sources if x.formula else [] for x in narrow)
        if all(value in extras for extras in others):
            return value.dtype
        formula = getattr(ends[0], "formula", None)
        return value.dtype if formula and overflows_float16(formula) else "float16"

    def _type_of(self, value: Value) -> str:
        placed = self._tensors.get(value)
        return placed.dtype if placed else self._types.get(value, value.dtype)

    def _gather_into(self, layer: Compute) -> None:
        """Have the writers of what a formula only moves write it in its place."""
        view, output = layer.formula.as_view(), layer.output
        if view and output not in self._tensors:
            dense = Tensor.dense("", "", output.dtype, view.source.shape)
            if self._suits(output, dense.viewed(output.shape, view.strides, view.offset)):
                return  # `_share` does it
        for source, places, box in moved_whole(layer.formula):
            if source in self._tensors or source.data is not None:
                continue
            part = _strided(self[output], source.shape, places)
            if not part or not _is_in_order(part) or not self._suits(source, part):
                continue
            if self._can_use(self._graph.writers[source], source, part):
                self._tensors[source] = part
                self.written.setdefault(layer, []).append(box)

    def _share(self, layer: Compute) -> None:
        formula, output = layer.formula, layer.output
        if output in self._tensors or not formula.as_view():
            return
        source, places = self[formula.body.value], rewriting.coordinates(formula.body)
        if (view := _strided(source, output.shape, places)) and self._suits(output, view):
            self._tensors[output], self.written[layer] = view, [((0,) * output.rank, output.shape)]

    def _suits(self, value: Value, tensor: Tensor) -> bool:
        if self._is_dense and not tensor.is_dense:
            return False
        return all(self._can_use(reader, value, tensor) for reader in self._graph.readers[value])

    def _can_use(self, layer: Layer, value: Value, tensor: Tensor) -> bool:
        """A GPU's first layer reads its image as it lies, or else pads it into a copy."""
        if self._builder.backend.is_gpu and isinstance(
            conv := getattr(layer, "workload", None), Conv2d
        ):
            is_first = any(conv.pad) and conv.groups == 1 and conv.input[-1] <= MAX_CHANNELS
            if is_first and value is layer.inputs[0] and min(tensor.strides) > 0:
                return True
        return _can_use(layer, value, tensor)


def _rounds_to_half(conversion: Node) -> bool:
    """Arithmetic on float16 is done in float32, but a cast to or from it shows a float16."""
    (x,) = conversion.args
    return conversion.dtype == "float16" or (x.dtype == "float16" and x.op not in ("read", "cast"))


def _is_safe_in_half(formula: Formula) -> bool:
    """A few sums, products and limits, as most activations are."""
    parts = [node for node in rewriting.walk(formula.body) if node.dtype != INDEX]
    is_plain = all(
        x.op in ("read", "const", "add", "sub", "mul", "min", "max", "select", "lt", "and")
        for x in parts
    )
    constants = (abs(x.value) for x in parts if x.op == "const")
    tables = (np.abs(x.data).max() for x in formula.sources if x.data is not None)
    is_small = max([0, *constants, *tables]) <= MAX_HALF_CONSTANT
    return is_plain and is_small and not overflows_float16(formula)


def _strided(whole: Tensor, shape: Shape, places: Sequence[Expr]) -> Tensor | None:
    """The elements at some places, which depend on the axes of a shape, if they step evenly."""
    terms, offset = terms_of(
        sum(x * stride for x, stride in zip(places, whole.strides, strict=True))
    )
    axes = axes_of(shape)
    if not terms.keys() <= set(axes):
        return None
    pairs = zip(axes, dense_strides(shape), strict=True)
    return whole.viewed(
        shape, [terms.get(x, 0) if isinstance(x, Node) else n for x, n in pairs], offset
    )


def _is_in_order(tensor: Tensor) -> bool:
    """Whether vectors along its last axis are whole."""
    strides = [s for s, n in zip(tensor.strides, tensor.shape, strict=True) if n > 1]
    return strides[-1:] in ([], [1])


def _has_even_rows(tensor: Tensor) -> bool:
    """Whether it is some of the columns of a dense tensor."""
    outer = [(n, s) for n, s in zip(tensor.shape[:-1], tensor.strides, strict=False) if n > 1]
    even = dense_strides([n for n, _ in outer])
    is_even = all(s == step * outer[-1][1] > 0 for (_, s), step in zip(outer, even, strict=True))
    return is_even and tensor.strides[-1] == 1


def _can_use(layer: Layer, value: Value, tensor: Tensor) -> bool:
    if isinstance(layer, Procedure):
        return tensor.is_dense and tensor.dtype == value.dtype and not tensor.offset
    if isinstance(layer, Compute) or tensor.is_dense:
        return True
    workload, is_output = layer.workload, value is layer.output
    if isinstance(workload, CachedAttention):
        return tensor.strides[-1] == 1 and any(
            value is layer.operands[x] for x in ("query", *CACHES)
        )
    if isinstance(workload, Attention):
        return not is_output or tensor.strides[-1] == 1
    if is_output or value not in layer.operands.values():
        return not is_output or (tensor.shape[-1] > 1 and tensor.strides[-1] == 1)
    # Other windows are read as runs of neighbouring pixels.
    is_by_pixel = isinstance(workload, Conv2d) and (
        any(workload.pad) or workload.weight[:2] == (1, 1)
    )
    return is_by_pixel and value is layer.operands["input"] and _has_even_rows(tensor)
