"""ONNX Runtime's quantiser, on some of a file's layers. This runs in a process of its own.

Only what a product reads is rounded. What follows a product stays in float until the next one,
which costs us nothing, since it is done while the accumulators are in registers.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from remote_tune.checking.reference import Arrays
from remote_tune.frontends.onnx.functions import opsets_of
from remote_tune.frontends.onnx.reader import needed_nodes, reads_of
from remote_tune.frontends.onnx.storage import Storage
from remote_tune.quantizing.statistics import Statistics
from remote_tune.workloads.base import Array

PRODUCTS = ("Conv", "Gemm", "MatMul")
# These work on int8 as it is. They are quantised where their result will be anyway.
MOVES = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
PER_CHANNEL_OPSET, PER_CHANNEL_IR = 13, 7
PROVIDERS, FLOAT = ["CPUExecutionProvider"], onnx.TensorProto.FLOAT


class File:
    def __init__(self, path: Path, _subgraph: int) -> None:
        self._path, self._session = path, lru_cache(maxsize=1)(_session)

    def prepare(self, folded: Path, outputs: Sequence[str]) -> list[list[str]]:
        """Write the float model with its norms folded. Returns the products that share an input."""
        self._model, self._folded, self._outputs = _folded(self._path, folded), folded, (*outputs,)
        graph, groups = self._model.graph, defaultdict(list)
        self._stored = stored = {x.name: x for x in graph.initializer}
        for node in needed_nodes(graph.node, outputs)[0]:
            if node.op_type in PRODUCTS and all(x in stored for x in node.input[1:] if x):
                weight = stored[node.input[1]]
                is_matrix = node.op_type == "Conv" or len(weight.dims) == 2
                if weight.data_type == weight.FLOAT and is_matrix and node.input[0] not in stored:
                    groups[node.input[0]].append(node)
        self._reads = Counter(x for node in graph.node for x in reads_of(node))
        self._reads.update({*outputs, *(value.name for value in graph.output)})
        self._groups = {name: [x.name for x in nodes] for name, nodes in groups.items()}
        self._statistics = {}
        for name, (first, *_) in groups.items():
            is_conv, sizes = first.op_type == "Conv", stored[first.input[1]].dims
            is_depthwise = is_conv and sizes[1] == 1 < sizes[0] == _attribute(first, "group", 1)
            axis = 1 if is_conv else 0 if _attribute(first, "transA", 0) else -1
            self._statistics[name] = Statistics(axis, is_depthwise and self._reads[name] == 1)
        return list(self._groups.values())

    def observe(self, inputs: Arrays, is_first_pass: bool) -> None:
        for name, x in self._evaluate(self._folded, tuple(self._groups), inputs).items():
            own = self._statistics[name]
            (own.widen if is_first_pass else own.count)(x)

    def write(self, numbers: Collection[int], path: Path) -> list[list[str]]:
        """Write the model with some groups in int8. Returns each group's names in that file."""
        model, ranges = copy.deepcopy(self._model), {}
        chosen = [x for n, own in enumerate(self._groups.values()) if n in numbers for x in own]
        for node in [node for node in model.graph.node if node.name in chosen]:
            statistics = self._statistics[node.input[0]]
            self._condition(model.graph, node, statistics)
            ranges[node.input[0]] = statistics.range
        for node in reversed(model.graph.node):
            is_move = node.op_type in MOVES and len(node.output) == 1
            if is_move and node.output[0] in ranges and self._reads[node.input[0]] == 1:
                ranges[node.input[0]] = ranges[node.output[0]]
                chosen.append(node.name)
        # Inference stops at another domain's operator, and the quantiser skips what has no type.
        untyped = ranges.keys() - {x.name for x in (*model.graph.input, *model.graph.value_info)}
        for name in sorted(untyped):
            model.graph.value_info.append(helper.make_tensor_value_info(name, FLOAT, None))
        ends = {name: tuple(np.array(x, np.float32) for x in own) for name, own in ranges.items()}
        quantizer = QDQQuantizer(
            model,
            per_channel=True,
            reduce_range=False,
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QInt8,
            tensors_range=TensorsData(CalibrationMethod.MinMax, ends),
            nodes_to_quantize=chosen,
            nodes_to_exclude=[],
            op_types_to_quantize=[*PRODUCTS, *MOVES],
            extra_options={
                "OpTypesToExcludeOutputQuantization": PRODUCTS,
                "ForceQuantizeNoInputCheck": True,
            },
        )
        _make_unsigned(quantizer.quantize_model().graph)
        quantizer.model.save_model_to_file(str(path))
        return list(self._groups.values())

    def run(self, path: Path, inputs: Arrays) -> Arrays:
        return self._evaluate(path, self._outputs, inputs)

    def _condition(self, graph: Any, node: Any, statistics: Statistics) -> None:
        """Give a product weights of its own, even out its input's channels, and mend its bias."""

        def stored(role: str, values: Array) -> str:
            name = f"{node.name}.{role}.for_int8"
            graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
            return name

        weight, *biases = (numpy_helper.to_array(self._stored[x]) for x in node.input[1:] if x)
        if statistics.is_evened:
            factors = statistics.factors.reshape(-1, *[1] * (weight.ndim - 2))
            weight, name = weight / factors[:, None], f"{node.name}.evened"
            scaling = helper.make_node(
                "Mul", [node.input[0], stored("factors", factors)], [name], name
            )
            graph.node.append(scaling)  # the quantiser sorts them
            node.input[0] = name
        rows = weight if node.op_type == "Conv" or _attribute(node, "transB", 0) else weight.T
        drift = statistics.drift(rows.reshape(*rows.shape[:2], -1))
        is_plain = _attribute(node, "alpha", 1) == _attribute(node, "beta", 1) == 1
        if node.op_type != "MatMul" and is_plain:
            biases = [sum(biases) - drift]
        node.input[1:] = [stored("weight", weight), *(stored("bias", x) for x in biases)]

    def _evaluate(self, path: Path, outputs: tuple[str, ...], inputs: Arrays) -> Arrays:
        session = self._session(path, outputs)
        fed = {x.name: inputs[x.name] for x in session.get_inputs()}
        return dict(zip(outputs, session.run(outputs, fed), strict=True))


def _make_unsigned(graph: Any) -> None:
    """Store the same numbers as uint8. With int8 weights, ONNX Runtime's sums saturate on AVX2."""
    names = {x for node in graph.node if node.op_type == "DequantizeLinear" for x in node.input}
    for tensor in graph.initializer:
        if tensor.name in names and tensor.data_type == tensor.INT8:
            values = numpy_helper.to_array(tensor).view(np.uint8) ^ np.uint8(128)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(values), tensor.name))


def _attribute(node: Any, name: str, default: float) -> Any:
    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)


def _session(path: Path, outputs: Sequence[str]) -> Any:
    model = onnx.load(path)
    present = {value.name for value in model.graph.output}
    model.graph.output.extend(helper.make_empty_tensor_value_info(x) for x in {*outputs} - present)
    options = onnxruntime.SessionOptions()
    # The file is then run as it is written, and no int8 sum saturates.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)


def _folded(source: Path, target: Path) -> Any:
    """Write and return a model with its weights inside it, and a name for every node."""
    model = onnx.load_model_from_string(source.read_bytes())
    Storage(source).embed(model.graph)
    stored = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in stored]:
        model.graph.input.remove(value)  # or it would not count as a constant
    model.ir_version = max(model.ir_version, PER_CHANNEL_IR)
    model.graph.ClearField("value_info")  # exporters leave some that are stale
    if opsets_of(model).get("", PER_CHANNEL_OPSET) < PER_CHANNEL_OPSET:
        model = onnx.version_converter.convert_version(model, PER_CHANNEL_OPSET)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(model.SerializeToString(), options, PROVIDERS)
    folded, taken = onnx.load(target), set[str]()
    folded.ClearField("opset_import")  # the runtime lists every domain that it knows
    folded.opset_import.extend(model.opset_import)
    folded.graph.ClearField("value_info")
    for number, node in enumerate(folded.graph.node):
        while not node.name or node.name in taken:
            node.name += f"{node.op_type}_{number}"
        taken.add(node.name)
    onnx.save(folded := onnx.shape_inference.infer_shapes(folded), target)
    return folded
