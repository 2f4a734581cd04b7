"""A small classifier with the usual layers at odd sizes, written as an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_network(path: Path) -> Path:
    random, nodes, weights = np.random.default_rng(0), list[Any](), list[Any]()

    def weight(*shape: int) -> str:
        values = random.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        weights.append(numpy_helper.from_array(values.astype(np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def layer(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    x = layer("Conv", "image", weight(12, 3, 3, 3), weight(12), strides=[2, 2], pads=[1] * 4)
    x = layer("MaxPool", layer("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    branch = layer("HardSwish", layer("Conv", x, weight(12, 1, 3, 3), group=12, pads=[1] * 4))
    x = layer("Add", x, layer("Conv", branch, weight(12, 12, 1, 1)))
    x = layer("Flatten", layer("GlobalAveragePool", x))
    x = layer("Gemm", x, weight(10, 12), weight(10), transB=1)
    nodes.append(helper.make_node("Softmax", [x], ["scores"]))
    ends = (("image", (1, 3, 29, 31)), ("scores", (1, 10)))
    given, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in ends)
    graph = helper.make_graph(nodes, "selftest", [given], [result], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path
