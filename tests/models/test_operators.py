"""Operators with no template, each after a convolution, so that it meets the changed layout."""

import re

import numpy as np
import pytest

from remote_tune import load_model, run_model
from tests.support.farm import command
from tests.support.networks import Network, assert_agrees


def whole(net, *values):
    return net.constant(values, np.int64)


def weights(net, *shape):
    return net.weight("", shape, 0.5, 1)


OPERATORS = {
    "leaky": lambda n, x: n.op("LeakyRelu", x, alpha=0.1),
    "prelu": lambda n, x: n.op("PRelu", x, weights(n, 4, 1, 1)),
    "hard_swish": lambda n, x: n.op("HardSwish", x),
    "gelu": lambda n, x: n.op("Mul", n.op("Erf", x), n.op("Tanh", x)),
    "power": lambda n, x: n.op("Pow", n.op("Abs", x), n.constant(1.5)),
    "open_clip": lambda n, x: n.op("Clip", x, n.constant(0.1)),
    "where": lambda n, x: n.op("Where", n.op("Greater", x, n.constant(0)), x, n.constant(-1)),
    "pad": lambda n, x: n.op("Pad", x, whole(n, 0, 0, 1, 2, 0, 0, 2, 1), mode="reflect"),
    "slice": lambda n, x: n.op("Slice", x, whole(n, 1), whole(n, 5), whole(n, 3), whole(n, 2)),
    "gather": lambda n, x: n.op("Gather", x, whole(n, 3, 0), axis=1),
    "nearest": lambda n, x: n.op("Resize", x, "", n.constant([1, 1, 2, 2]), mode="nearest"),
    "shuffle": lambda n, x: n.op("DepthToSpace", x, blocksize=2),
    "ceil_pool": lambda n, x: n.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "deconvolution": lambda n, x: n.op("ConvTranspose", x, weights(n, 4, 2, 2, 2), strides=[2, 2]),
    "same_pad": lambda n, x: n.op("Conv", x, weights(n, 2, 4, 2, 2), auto_pad="SAME_UPPER"),
    "conv1d": lambda n, x: n.op(
        "Conv", n.op("Reshape", x, whole(n, 1, 4, -1)), weights(n, 2, 4, 3)
    ),
    "layer_norm": lambda n, x: n.op("LayerNormalization", x, weights(n, 6), weights(n, 6)),
    "instance_norm": lambda n, x: n.op("InstanceNormalization", x, weights(n, 4), weights(n, 4)),
    "own_shape": lambda n, x: n.op("Reshape", n.op("Neg", x), n.op("Shape", x)),
    "dropout": lambda n, x: n.op("Dropout", x),
    "log_softmax": lambda n, x: n.op("LogSoftmax", x, axis=1),
}


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_they_agree_with_onnx_runtime(request, tmp_path, device):
    net = Network(x=[1, 3, 6, 6])
    x = net.conv("x", 3, 4, 3)
    path = net.save(tmp_path / "m.onnx", **{name: add(net, x) for name, add in OPERATORS.items()})
    model = load_model(path)
    inputs = model.sample_inputs()
    assert_agrees(path, inputs, run_model(request.getfixturevalue(device), model, inputs).outputs)


@pytest.mark.parametrize(
    ("add", "cause"),
    [
        (
            lambda n: n.op(
                "CumSum", n.op("TopK", "x", whole(n, 2), outputs=2)[0], n.constant(1, np.int64)
            ),
            "topk .*cumsum ",
        ),
        (lambda n: n.op("MatMul", "x", weights(n, 5, 5)), "TVM cannot import"),
    ],
)
def test_a_refusal_is_one_line(home, tmp_path, add, cause):
    net = Network(x=[4, 4])
    done = command("run", net.save(tmp_path / "m.onnx", y=add(net)))
    assert done.returncode == 2
    assert re.fullmatch(f"Error: .*{cause}.*\n", done.stderr), done.stderr
