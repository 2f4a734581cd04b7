"""Model files to Relax, through TVM's front ends. No name from a file gets past this module."""

import contextlib
import gc
import importlib
import itertools
import math
import os
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from remote_tune.protocol.errors import Error, UsageError
from remote_tune.workloads.base import Shape, shape_text

MAX_FILE_BYTES = 2 << 30
# Control flow, and results whose shape depends on the data.
DYNAMIC = {"If", "Loop", "Scan", "NonZero", "Unique", "Compress", "NonMaxSuppression"}


@dataclass(frozen=True)
class Imported:
    module: Any
    inputs: list[str]
    outputs: list[str]


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def read_model(path: Path, shapes: Mapping[str, Shape]) -> Imported:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    read = {".onnx": _read_onnx, ".tflite": _read_tflite}.get(path.suffix.lower())
    if read is None:
        raise UsageError(f"{path} is not named like a model: give an .onnx or .tflite file")
    return read(path, data, shapes)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """TVM's C++ writes straight to standard error."""
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextlib.contextmanager
def blaming(text: str) -> Iterator[None]:
    """The front ends raise, print and warn in every way; a user gets one line."""
    with warnings.catch_warnings(action="ignore"), _silenced():
        try:
            yield
        except Exception as error:
            # A half-built module complains when it is freed, so let that happen here.
            traceback.clear_frames(error.__traceback__)
            gc.collect()
            if isinstance(error, Error):
                raise
            raise UsageError(f"{text}: {one_line(error)}") from error


def _fixed_shapes(
    declared: Mapping[str, Sequence[int | None]], given: Mapping[str, Shape]
) -> list[Shape]:
    shapes = {}
    for typed, shape in given.items():
        alike = [name for name in declared if name.lower() == typed.lower()]
        name = alike[0] if len(alike) == 1 else typed
        if name not in declared:
            raise UsageError(f"the model has no input {typed!r}: choose from {list(declared)}")
        sizes = declared[name]
        if (
            len(shape) != len(sizes)
            or any(a not in (None, b) for a, b in zip(sizes, shape, strict=True))
            or 0 in shape
        ):
            wanted = "x".join("?" if size is None else str(size) for size in sizes)
            raise UsageError(f"the input {name!r} is {wanted}, and cannot be {shape_text(shape)}")
        shapes[name] = shape
    if open_ := [name for name, sizes in declared.items() if None in sizes and name not in shapes]:
        cures = (
            f"--shape {name}={'x'.join(str(n or 1) for n in declared[name])}" for name in open_
        )
        raise UsageError(f"an input has an open dimension: fix it, as in {' '.join(cures)!r}")
    return [shapes.get(name) or tuple(n or 1 for n in sizes) for name, sizes in declared.items()]


def _read_onnx(path: Path, data: bytes, given: Mapping[str, Shape]) -> Imported:
    import onnx
    from onnx import external_data_helper
    from tvm.relax.frontend.onnx import onnx_frontend

    with blaming(f"{path} is damaged, or not an ONNX model"):
        model = onnx.load_model_from_string(data)
        graph = model.graph
        if not graph.output or not model.opset_import:
            raise ValueError("it has no graph")
    known = {*onnx_frontend._get_convert_map(), "Constant"} - DYNAMIC
    if unknown := sorted({node.op_type for node in graph.node} - known):
        raise UsageError(
            f"{path} has operators that are not supported: {', '.join(map(repr, unknown))}"
        )
    external = filter(external_data_helper.uses_external_data, graph.initializer)
    places = {e.value for tensor in external for e in tensor.external_data if e.key == "location"}
    if missing := sorted(place for place in places if not (path.parent / place).is_file()):
        raise UsageError(f"{path} keeps its weights in {missing[0]!r}: put that file beside it")
    with blaming(f"cannot read the external weights of {path}"):
        external_data_helper.load_external_data_for_model(model, str(path.parent))

    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    declared = {
        value.name: [
            dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim
        ]
        for value in inputs
    }
    for value, shape in zip(inputs, _fixed_shapes(declared, given), strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=True):
            dim.dim_value = size
    outputs = [value.name for value in graph.output]

    counter = itertools.count()
    safe: dict[str, str] = defaultdict(lambda: f"t{next(counter)}", {"": ""})
    named: Any
    for named in (*graph.input, *graph.initializer, *graph.output, *graph.value_info):
        named.name = safe[named.name]
    for node in graph.node:
        node.input[:], node.output[:] = (
            [safe[n] for n in names] for names in (node.input, node.output)
        )
    clip = mock.patch.object(onnx_frontend, "Clip", _plain_clip(onnx_frontend.Clip))
    with blaming(f"TVM cannot import {path}"), clip:
        return Imported(onnx_frontend.from_onnx(model), list(declared), outputs)


def _plain_clip(stock: Any) -> Any:
    """The front end hides Clip in finished kernels, which neither fuse nor change layout."""
    import tvm

    def get_converter(opset: int) -> Any:
        def convert(builder: Any, inputs: Any, attributes: Any, params: Any) -> Any:
            limits = [attributes.get("min", inputs[1]), attributes.get("max", inputs[2])]
            limits = [
                x.value.numpy().item() if isinstance(x, tvm.ir.GenericConst) else x for x in limits
            ]
            if all(isinstance(limit, float) and math.isfinite(limit) for limit in limits):
                low, high = (tvm.relax.const(x, str(inputs[0].ty.dtype)) for x in limits)
                return tvm.relax.op.minimum(tvm.relax.op.maximum(inputs[0], low), high)
            return stock.get_converter(opset)(builder, inputs, attributes, params)

        return convert

    return type("Clip", (stock,), {"get_converter": staticmethod(get_converter)})


def _read_tflite(path: Path, data: bytes, given: Mapping[str, Shape]) -> Imported:
    import tflite

    frontend = importlib.import_module("tvm.relax.frontend.tflite.tflite_frontend")
    with blaming(f"{path} is damaged, or not a TFLite model"):
        if data[4:8] != b"TFL3":
            raise ValueError("it does not begin as one")
        model = tflite.Model.GetRootAsModel(data, 0)
        graph = model.Subgraphs(0)
        for buffer in map(model.Buffers, range(model.BuffersLength())):
            buffer.DataAsNumpy()  # fails if the file is cut short
        inputs = [graph.Tensors(graph.Inputs(n)) for n in range(graph.InputsLength())]
        outputs = [graph.Tensors(graph.Outputs(n)) for n in range(graph.OutputsLength())]
        declared: dict[str, list[int | None]] = {}
        for tensor in inputs:
            declared[tensor.Name().decode()] = [
                tensor.Shape(n) for n in range(tensor.ShapeLength())
            ]
        names = [tensor.Name().decode() for tensor in outputs]
    # The file's own sizes are built into its operators, so --shape can only confirm them.
    _fixed_shapes(declared, given)
    numbered = mock.patch.object(frontend, "get_tensor_name", lambda _, index: f"t{index}")
    with blaming(f"TVM cannot import {path}"), numbered:
        return Imported(frontend.from_tflite(model), list(declared), names)
