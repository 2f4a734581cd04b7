"""The type that each layer of a model computes in, and what a user should know of that."""

from collections.abc import Sequence

from remote_tune.cards import counted
from remote_tune.expressions import rewriting
from remote_tune.expressions.functions import is_float
from remote_tune.graph.layers import Layer, TunedLayer
from remote_tune.graph.naming import does_work, main_origin, own_origins
from remote_tune.graph.operations import Compute
from remote_tune.workloads.blocks import BlockMatmul

# These bring int8 to another scale, in float32 registers, as in XNNPACK and ONNX Runtime.
RESCALING = {
    *("const", "read", "cast", "add", "sub", "mul", "div", "neg", "min", "max", "select"),
    *("reduce", "abs", "rint", "round", "floor", "trunc", "exact_div", "fence"),
}

MAX_NAMED_OPERATORS = 8


def own_type(layer: Layer) -> str:
    if isinstance(layer, TunedLayer):
        return getattr(layer.workload, "activations", layer.workload.dtype)
    types = [x.dtype for x in (*layer.outputs, *layer.inputs) if x.data is None]
    if isinstance(layer, Compute):
        types += [x.dtype for x in rewriting.walk(layer.formula.body) if x.op not in RESCALING]
    floats = [dtype.replace("float16", "float32") for dtype in types if is_float(dtype)]
    return max(floats, default=types[0])


def float_notes(layers: Sequence[Layer]) -> list[str]:
    """Name a quantised model's operators that compute in float, but for plain conversions."""
    tuned = {
        type(x.workload) for x in layers if isinstance(x, TunedLayer) and own_type(x) == "int8"
    }
    if tuned == {BlockMatmul}:  # such a file leaves all else in float
        return []
    pairs = zip(layers, own_origins(layers), strict=True)
    mains = (main_origin(origins) for layer, origins in pairs if is_float(own_type(layer)))
    names = list(dict.fromkeys(x.operator for x in mains if x and does_work(x)))
    if len(names) > MAX_NAMED_OPERATORS:
        names[MAX_NAMED_OPERATORS:] = [f"{len(names) - MAX_NAMED_OPERATORS} more"]
    note = f"the model is quantised, but these operators compute in float: {', '.join(names)}"
    return [note] if names else []


def storage_note(layers: Sequence[Layer]) -> str:
    """Say how many of the tuned layers were converted to float16."""
    tuned = [layer for layer in layers if isinstance(layer, TunedLayer)]
    converted = len(float16_layers(layers))
    return f"{converted} of {counted(len(tuned), 'tuned layer')} converted to float16"


def float16_layers(layers: Sequence[Layer]) -> list[Layer]:
    return [x for x in layers if isinstance(x, TunedLayer) and x.workload.dtype == "float16"]
