"""Three-layer models, and copies of them with one fault in the middle layer.

A copy that is checked against the original's file is what a wrong import looks like.
"""

import dataclasses

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from remote_tune import load_model
from tests.support.networks import Network

SIZE, CHANNELS = 10, 8
STEP, WEIGHT_STEP, ZERO = 0.05, 0.002, -20


@dataclasses.dataclass(frozen=True)
class Layer:
    pads: tuple[int, int] = (1, 1)  # before and after
    bias: float = 1.0  # a factor
    scale: float = 1.0  # a factor on the weights
    zero_in: int = 0  # added to the zero points
    zero_out: int = 0


FAULTS = {
    "zero point": Layer(zero_out=1),
    "dropped bias": Layer(bias=0),
    "scale": Layer(scale=1.02),
    "shifted pad": Layer(pads=(2, 0)),
}


def planted(write, folder, fault, **options):
    suffix = ".tflite" if write in (lite_int8, lite_dynamic_range) else ".onnx"
    right = write(folder / f"right{suffix}", Layer())
    wrong = load_model(write(folder / f"wrong{suffix}", fault), **options)
    return dataclasses.replace(wrong, path=right)


def _layers(middle):
    """A name, int8 weights in OHWI, and a bias of about two steps."""
    rng = np.random.default_rng(0)
    for name, layer in (("first", Layer()), ("middle", middle), ("last", Layer())):
        weight = rng.integers(-127, 128, (CHANNELS, 3, 3, CHANNELS)).astype("i1")
        yield name, layer, weight, rng.uniform(-3 * STEP, 3 * STEP, CHANNELS) * layer.bias


def _named(net, name):
    net.nodes[-1].name = name


def onnx_float(path, middle):
    net, x = Network(x=[1, CHANNELS, SIZE, SIZE]), "x"
    for name, layer, weight, bias in _layers(middle):
        real = net.constant(weight.transpose(0, 3, 1, 2) * WEIGHT_STEP * layer.scale)
        x = net.op("Conv", x, real, net.constant(bias), pads=np.repeat(layer.pads, 2))
        _named(net, name)
        x = net.op("Relu", x)
    return net.save(path, y=net.op("GlobalAveragePool", x))


def onnx_int8(path, middle):
    net = Network(x=[1, CHANNELS, SIZE, SIZE])

    def terms(shift=0):
        return net.constant(STEP), net.constant(128 + ZERO + shift, "u1")

    x = net.op("QuantizeLinear", "x", net.constant(1 / 100), terms()[1])
    for name, layer, weight, bias in _layers(middle):
        weights = net.constant(weight.transpose(0, 3, 1, 2), "i1")
        x = net.op(
            "QLinearConv",
            *(x, *terms(layer.zero_in)),
            *(weights, net.constant(WEIGHT_STEP / 2 * layer.scale), net.constant(0, "i1")),
            *terms(layer.zero_out),
            net.constant(bias / (STEP * WEIGHT_STEP / 2), "i4"),
            pads=np.repeat(layer.pads, 2),
        )
        _named(net, name)
    return net.save(path, y=net.op("GlobalAveragePool", net.op("DequantizeLinear", x, *terms())))


class _Lite:
    def __init__(self):
        self.model, self.graph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], [0]

    def tensor(self, name, dtype, shape, scale=None, zero=0, data=None):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name, list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        if scale:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [scale], [zero]
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT())
            self.model.buffers[-1].data = np.frombuffer(np.asarray(data, dtype).tobytes(), "u1")
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def op(self, kind, inputs, output, options=None):
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(schema.BuiltinOperator, kind)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, [output]
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        self.graph.outputs = [output]
        return output

    def save(self, path):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def lite_int8(path, middle, dtype="i1"):
    lite, step = _Lite(), STEP if dtype == "i1" else None
    shape, wide = (1, SIZE, SIZE, CHANNELS), (1, SIZE + 2, SIZE + 2, CHANNELS)
    zero = ZERO
    x = lite.tensor("x", dtype, shape, step, zero)
    options = schema.Conv2DOptionsT()
    options.padding, options.strideH, options.strideW = schema.Padding.VALID, 1, 1
    for name, layer, weight, bias in _layers(middle):
        pads = lite.tensor("", "i4", (4, 2), data=[(0, 0), layer.pads, layer.pads, (0, 0)])
        x = lite.op("PAD", [x, pads], lite.tensor(f"{name} pad", dtype, wide, step, zero))
        weight_step, zero = WEIGHT_STEP / 2 * layer.scale, ZERO + layer.zero_out
        weights = lite.tensor("", "i1", weight.shape, weight_step, data=weight)
        biases = (
            lite.tensor("", "i4", bias.shape, step * weight_step, data=bias / (step * weight_step))
            if step
            else lite.tensor("", "f4", bias.shape, data=bias)
        )
        result = lite.tensor(name, dtype, shape, step, zero)
        x = lite.op("CONV_2D", [x, weights, biases], result, options)
    axes = lite.tensor("", "i4", (2,), data=[1, 2])
    mean = lite.tensor("y", dtype, (1, CHANNELS), step, ZERO)
    lite.op("MEAN", [x, axes], mean, schema.ReducerOptionsT())
    return lite.save(path)


def lite_dynamic_range(path, middle):
    return lite_int8(path, middle, "f4")
