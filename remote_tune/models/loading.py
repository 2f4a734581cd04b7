"""From a model file to its layers."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvm import relax

from remote_tune.models import files, fusion
from remote_tune.models.graph import Layer, Model, TunedLayer, Value
from remote_tune.models.tracing import Tracer, copy
from remote_tune.protocol.errors import UsageError
from remote_tune.protocol.messages import MAX_BLOB_BYTES
from remote_tune.protocol.program import Role

# Channels are innermost between layers, so that no layer transposes or repacks its input.
# TVM has a transposed convolution for channels-first only.
LAYOUTS = {"relax.nn.conv2d": ["NHWC", "HWIO"], "relax.nn.conv2d_transpose": ["NCHW", "IOHW"]}


def load_model(
    path: str | Path, shapes: Mapping[str, Sequence[int]] | None = None, dtype: str | None = None
) -> Model:
    """Read an .onnx or .tflite file. Raises UsageError, naming all that is not supported.

    `shapes` fixes inputs that have open dimensions. `dtype="float16"` converts the
    convolutions and matrix products; inputs and outputs keep their types.
    """
    if dtype not in (None, "float32", "float16"):
        raise UsageError(f"a model can be converted to float16, and not to {dtype}")
    path = Path(path)
    imported = files.read_model(path, {name: (*x,) for name, x in (shapes or {}).items()})
    with files.blaming(f"TVM cannot prepare {path}"):
        module = relax.transform.DecomposeOpsForInference()(imported.module)
        with contextlib.suppress(RuntimeError):  # the file's own layout is slower, but as right
            module = relax.transform.ConvertLayout(LAYOUTS)(module)
        tracer = Tracer()
        inputs = [tracer.values_for(parameter.ty) for parameter in module["main"].params]
        results = tracer.trace(module, inputs)
        if tracer.problems:
            listed = "; ".join(f"{name} ({why})" for name, why in tracer.problems.items())
            raise UsageError(f"{path} has operators that are not supported: {listed}")
        results = list(results) if isinstance(results, tuple) else [results]
        layers = fusion.fuse(tracer, results)

    # Each output needs memory of its own, which an input or another output is not.
    outputs, taken = {}, {value.name for value in inputs}
    for name, value in zip(imported.outputs, results, strict=True):
        if value.name in taken or value.data is not None:
            layers.append(copy(value, value := tracer.new(value.shape, value.dtype)))
        taken.add(value.name)
        outputs[f"{name}:output" if name in imported.inputs else name] = value
    named = dict(zip(imported.inputs, inputs, strict=True))
    model = Model(path.name, named, outputs, tuple(layers), tracer.quantized)
    if not all(0 < value.buffer(Role.SCRATCH).nbytes < MAX_BLOB_BYTES for value in model.values()):
        raise UsageError(f"{path} has a tensor that is empty, or over {MAX_BLOB_BYTES >> 30} GiB")
    return _in_half_precision(model, tracer) if dtype == "float16" else model


def _in_half_precision(model: Model, tracer: Tracer) -> Model:
    """Other layers stay in float32: they cost little, and a softmax needs the range."""
    halves: dict[str, Value] = {}
    layers: list[Layer] = []

    def half(value: Value, is_input: bool) -> Value:
        if value.name not in halves:
            halves[value.name] = tracer.new(value.shape, "float16", value.data)
            if is_input and value.data is None:
                layers.append(copy(value, halves[value.name]))
        return dataclasses.replace(halves[value.name], shape=value.shape)

    for layer in model.layers:
        if not isinstance(layer, TunedLayer) or layer.workload.dtype != "float32":
            layers.append(layer)
            continue
        tensors = {name: half(value, name != "output") for name, value in layer.tensors.items()}
        layers.append(TunedLayer(dataclasses.replace(layer.workload, dtype="float16"), tensors))
        layers.append(copy(tensors["output"], layer.tensors["output"]))
    needed = fusion.needed(layers, model.outputs.values())
    return dataclasses.replace(model, layers=tuple(needed), original=model)
