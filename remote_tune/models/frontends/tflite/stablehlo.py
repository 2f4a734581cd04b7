"""StableHLO's operators that move and compare elements. The element-wise ones are arithmetic's."""

from collections.abc import Mapping, Sequence
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from remote_tune.expressions.formulas import clamp
from remote_tune.expressions.nodes import INDEX, Expr, apply, cast, constant
from remote_tune.models.building import Unsupported
from remote_tune.models.frontends.tflite import file, layouts
from remote_tune.models.frontends.tflite.converters import Operator, converts
from remote_tune.models.frontends.tflite.indexing import overwritten
from remote_tune.models.operations import Value
from remote_tune.models.operators import shapes, sorting

DIRECTIONS = {
    number: name[-2:].lower()
    for number, name in file.names_in(schema.StablehloComparisonDirection).items()
}
TOTAL_ORDER = schema.StablehloComparisonType.STABLEHLO_COMPARISON_TYPE_FLOAT_TOTAL_ORDER


@converts("STABLEHLO_BROADCAST_IN_DIM")
def broadcast(op: Operator) -> Value:
    x, axes = op.input(0), op.sizes("broadcastDimensions")
    return op.g.compute(op.output().shape, lambda *i: x.at(*(i[axis] for axis in axes)), x.dtype)


@converts("STABLEHLO_RESHAPE", moves=True)
def reshape(op: Operator) -> Value:
    return shapes.reshape(op.g, op.input(0), op.output().shape)


@converts("STABLEHLO_TRANSPOSE", moves=True)
def transpose(op: Operator) -> Value:
    return shapes.transpose(op.g, op.input(0), op.sizes("permutation"))


@converts("STABLEHLO_CONCATENATE", moves=True)
def concatenate(op: Operator) -> Value:
    return shapes.concatenate(op.g, op.inputs(), op.option("dimension"))


@converts("STABLEHLO_SLICE", moves=True)
def cut(op: Operator) -> Value:
    parts = zip(*map(op.sizes, ("startIndices", "limitIndices", "strides")), strict=True)
    return shapes.take(op.g, op.input(0), {axis: slice(*part) for axis, part in enumerate(parts)})


@converts("STABLEHLO_DYNAMIC_SLICE")
def cut_anywhere(op: Operator) -> Value:
    x, *starts = op.inputs()
    return layouts.window(op.g, x, starts, op.sizes("sliceSizes"))


@converts("STABLEHLO_DYNAMIC_UPDATE_SLICE")
def overwrite(op: Operator) -> Value:
    x, part, *starts = op.inputs()
    return overwritten(op.g, x, part, starts)


@converts("STABLEHLO_PAD")
def pad(op: Operator) -> Value:
    x, fill = op.inputs()
    spread = layouts.dilated(op.g, x, [gap + 1 for gap in op.sizes("interiorPadding")], fill)
    borders = zip(op.sizes("edgePaddingLow"), op.sizes("edgePaddingHigh"), strict=True)
    return shapes.pad(op.g, spread, list(borders), fill=fill)


@converts("STABLEHLO_IOTA")
def count_along(op: Operator) -> Value:
    axis, shape, dtype = op.option("iotaDimension"), op.output().shape, op.output().dtype
    return op.g.compute(shape, lambda *i: constant(cast(i[axis], dtype), dtype), dtype)


@converts("STABLEHLO_CLAMP")
def limit(op: Operator) -> Value:
    return op.g.map(clamp, op.real(1), op.real(0), op.real(2))


@converts("STABLEHLO_CUSTOM_CALL")
def annotate(op: Operator) -> Value:
    if (target := op.option("callTargetName", b"")) != b"Sharding":
        raise Unsupported(f"it calls {target.decode(errors='replace')!r}")
    op.ignore("backendConfig", "apiVersion", "customAttributes")  # how to share it among devices
    return op.input(0)


def _direction(options: Mapping[str, Any]) -> str:
    if options.get("compareType") == TOTAL_ORDER:
        raise Unsupported("it compares floats in their total order")
    return DIRECTIONS[options.get("comparisonDirection", 0)]


@converts("STABLEHLO_COMPARE")
def compare(op: Operator) -> Value:
    direction = _direction(
        {name: op.option(name) for name in ("compareType", "comparisonDirection")}
    )
    operands = [op.real(0), op.real(1)][:: -1 if direction[0] == "g" else 1]
    return op.g.map(lambda a, b: apply(direction.replace("g", "l"), a, b), *operands)


def only_operator(op: Operator, option: str) -> tuple[file.Node, list[int]]:
    """The one operator that gives a called graph's result, and which of its inputs that takes."""
    graph = op.scope.subgraph(op.option(option))
    nodes = graph.nodes
    if (
        len(nodes) != 1
        or nodes[0].outputs != graph.outputs
        or not {*nodes[0].inputs} <= {*graph.inputs}
    ):
        raise Unsupported("the graph that it calls is more than one operator")
    return nodes[0], [graph.inputs.index(number) for number in nodes[0].inputs]


@converts("STABLEHLO_SORT")
def sort(op: Operator) -> list[Value]:
    op.ignore("isStable")  # ours always is
    node, (left, right) = only_operator(op, "comparatorSubgraphIndex")
    direction = _direction(node.options) if node.name == "STABLEHLO_COMPARE" else ""
    if direction not in ("lt", "gt") or left // 2 != right // 2 or left == right:
        raise Unsupported("its order is neither rising nor falling")
    keys = op.input(left // 2)
    axis, is_falling = shapes.axis_of(op.option("dimension"), keys.rank), direction == "gt"
    _, order = sorting.top_k(
        op.g, keys, keys.shape[axis], axis, is_falling == (left < right), "int32"
    )
    return [sorting.taken_along(op.g, x, order, axis) for x in op.inputs()]


class Windows:
    """Gather and scatter have a window at each of many starts, and interleave those two's axes."""

    def __init__(self, op: Operator, window_axes: str, dropped_axes: str, index_axes: str) -> None:
        op.ignore("indicesAreSorted", "uniqueIndices")  # promises, for speed
        self.axes, self._targets = op.sizes(window_axes), op.sizes(index_axes)
        self._rank, self._indices = op.input(0).rank, op.input(1)
        self.kept = [axis for axis in range(self._rank) if axis not in op.sizes(dropped_axes)]
        self._vector = op.option("indexVectorDim")
        self.batch = [n for axis, n in enumerate(self._indices.shape) if axis != self._vector]

    def parts(self, i: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        """For each axis of the operand: the window's start, and the place in the window."""
        batch = [n for axis, n in enumerate(i) if axis not in self.axes]
        starts = {}
        for n, target in enumerate(self._targets):
            at = [*batch[: self._vector], n, *batch[self._vector :]][: self._indices.rank]
            starts[target] = self._indices.at(*at).astype(INDEX)
        offsets = dict(zip(self.kept, (i[axis] for axis in self.axes), strict=True))
        return [(starts.get(axis, 0), offsets.get(axis, 0)) for axis in range(self._rank)]


@converts("STABLEHLO_GATHER")
def gather(op: Operator) -> Value:
    x, sizes = op.input(0), op.sizes("sliceSizes")
    windows = Windows(op, "offsetDims", "collapsedSliceDims", "startIndexMap")
    shape = list(windows.batch)
    for axis, source in zip(windows.axes, windows.kept, strict=True):
        shape.insert(axis, sizes[source])

    def gathered(*i: Expr) -> Expr:
        parts = zip(windows.parts(i), x.shape, sizes, strict=True)
        return x.at(*(clamp(start, 0, extent - size) + n for (start, n), extent, size in parts))

    return op.g.compute(shape, gathered, x.dtype)
