"""StableHLO's operators that combine elements: reductions, scattering and products."""

import math

from ai_edge_litert import schema_py_generated as schema

from remote_tune.expressions import formulas
from remote_tune.expressions.formulas import within
from remote_tune.expressions.functions import equal
from remote_tune.expressions.nodes import Expr, apply, cast, constant, select
from remote_tune.models.building import GraphBuilder, Unsupported
from remote_tune.models.frontends.tflite import file
from remote_tune.models.frontends.tflite.converters import Operator, converts
from remote_tune.models.frontends.tflite.layouts import dilated
from remote_tune.models.frontends.tflite.stablehlo import Windows, only_operator
from remote_tune.models.operations import Value
from remote_tune.models.operators import products, reductions, scattering, shapes, windows
from remote_tune.models.operators.windows import Slide

KINDS = {
    "ADD": "add",
    "MUL": "mul",
    "MULTIPLY": "mul",
    "MAXIMUM": "max",
    "MINIMUM": "min",
    "AND": "and",
    "OR": "or",
    "ALL": "and",
    "ANY": "or",
}
FUNCTION_NAMES = file.names_in(schema.ReduceWindowFunction)


def _kind(op: Operator, name: str) -> str:
    kind = KINDS.get(name.removeprefix("STABLEHLO_").removeprefix("LOGICAL_"), "")
    if op.input(0).dtype == "bool" and kind:
        return scattering.OF_BOOLS.get(kind, kind)
    if kind not in scattering.OF_BOOLS:
        raise Unsupported(f"it combines elements with {name}")
    return kind


def _called_kind(op: Operator, option: str) -> str:
    node, places = only_operator(op, option)
    is_plain = sorted(places) == [0, 1] and not node.options.get("fusedActivationFunction")
    return _kind(op, node.name if is_plain else "a function of its own")


def _started(g: GraphBuilder, kind: str, x: Value, first: Value) -> Value:
    return g.map(lambda a, b: apply(kind, a, b), x, shapes.reshape(g, first, []))


@converts("STABLEHLO_REDUCE")
def reduce(op: Operator) -> Value:
    kind = _called_kind(op, "bodySubgraphIndex")
    totals = reductions.reduce(op.g, kind, op.input(0), op.sizes("dimensions"), False)
    return _started(op.g, kind, totals, op.input(1))


def _reduced_windows(op: Operator, kind: str, x: Value, slides: list[Slide]) -> Value:
    def element(*i: Expr) -> Expr:
        taps = [slide.size for slide in slides]
        return formulas.reduce(kind, taps, lambda *tap: x.at(*windows.places(slides, i, tap)))

    sizes = [slide.count(extent) for slide, extent in zip(slides, x.shape, strict=True)]
    return _started(op.g, kind, op.g.compute(sizes, element), op.input(1))


def _borders(op: Operator, count: int) -> list[tuple[int, int]]:
    flat = op.sizes("padding") or [0] * 2 * count
    return list(zip(flat[::2], flat[1::2], strict=True))


@converts("STABLEHLO_REDUCE_WINDOW")
def reduce_padded_windows(op: Operator) -> Value:
    g, x, fill = op.g, op.input(0), op.input(1)
    names = ("windowDimensions", "windowStrides", "windowDilations", "baseDilations")
    *parts, gaps = (op.sizes(name) or [1] * x.rank for name in names)
    padded = shapes.pad(g, dilated(g, x, gaps, fill), _borders(op, x.rank), fill=fill)
    slides = [Slide(*part) for part in zip(*parts, strict=True)]
    return _reduced_windows(op, _called_kind(op, "bodySubgraphIndex"), padded, slides)


@converts("REDUCE_WINDOW")
def reduce_windows(op: Operator) -> Value:
    slides = [Slide(*part) for part in zip(op.ints(2), op.ints(3), op.ints(4), strict=True)]
    kind = _kind(op, FUNCTION_NAMES[op.option("reduceFunction")])
    return _reduced_windows(op, kind, op.input(0), slides)


@converts("STABLEHLO_SCATTER")
def scatter(op: Operator) -> Value:
    g, x, updates = op.g, op.input(0), op.input(2)
    body = op.scope.subgraph(op.option(option := "updateComputationSubgraphIndex"))
    kind = "set" if body.outputs == body.inputs[1:] else _called_kind(op, option)
    layout = Windows(op, "updateWindowDims", "insertedWindowDims", "scatterDimsToOperandDims")

    def coordinate(*i: Expr) -> Expr:
        result = constant(0, "int32")
        for axis, (start, offset) in enumerate(layout.parts(i[:-1])):
            own = select(within(start + offset, x.shape[axis]), start + offset, x.shape[axis])
            result = select(equal(i[-1], axis), cast(own, "int32"), result)
        return result

    return scattering.scatter_nd(
        g, x, g.compute((*updates.shape, x.rank), coordinate), updates, kind
    )


@converts("STABLEHLO_DOT_GENERAL")
def multiply(op: Operator) -> Value:
    op.ignore("precisionConfig")  # ours is always the highest
    g, matrices, sizes = op.g, [], []
    for side, x in zip(("lhs", "rhs"), (op.real(0), op.real(1)), strict=True):
        batch, summed = (
            op.sizes(f"{side}{kind}Dimensions") for kind in ("Batching", "Contracting")
        )
        free = [axis for axis in range(x.rank) if axis not in (*batch, *summed)]
        groups = (batch, free, summed) if side == "lhs" else (batch, summed, free)
        ordered = shapes.transpose(g, x, [axis for group in groups for axis in group])
        flat = [math.prod(x.shape[axis] for axis in group) for group in groups]
        wide = ordered if op.output_scales() else g.cast(ordered, op.output().dtype)
        matrices.append(shapes.reshape(g, wide, flat[not batch :]))
        sizes += [x.shape[axis] for axis in ([*batch, *free] if side == "lhs" else free)]
    return shapes.reshape(g, products.matmul(g, *matrices), sizes)


@converts("STABLEHLO_CONVOLUTION")
def convolve(op: Operator) -> Value:
    op.ignore("precisionConfig")
    if op.option("batchGroupCount") > 1:
        raise Unsupported("its batch is in groups")

    def order(side: str) -> list[int]:
        inner = op.sizes(f"{side}SpatialDimensions")
        return [op.option(f"{side}BatchDimension"), *inner, op.option(f"{side}FeatureDimension")]

    g, taps = op.g, op.sizes("kernelSpatialDimensions")
    channels = [op.option(f"kernel{side}FeatureDimension") for side in ("Input", "Output")]
    weight = shapes.transpose(g, op.real(1), [*taps, *channels])
    flips = {n: slice(None, None, -1) for n, flag in enumerate(op.sizes("windowReversal")) if flag}
    strides, gaps, dilations = (
        op.sizes(name) or [1] * len(taps)
        for name in ("windowStrides", "lhsDilation", "rhsDilation")
    )
    x = shapes.transpose(g, op.real(0), order("input"))
    x = dilated(g, x, [1, *gaps, 1], g.constant(0, x.dtype))
    parts = zip(weight.shape[:-2], strides, dilations, _borders(op, len(taps)), strict=True)
    slides = [Slide(size, stride, step, *border) for size, stride, step, border in parts]
    groups = max(op.option("featureGroupCount"), 1)
    y = products.convolve(g, x, shapes.take(g, weight, flips), slides, groups)
    return shapes.transpose(g, y, [order("output").index(axis) for axis in range(y.rank)])
