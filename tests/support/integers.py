"""One model of awkward int8 layers, and its answers in NumPy's int64."""

import itertools

import numpy as np

from tests.support.onnx_text import write

TEXT = """
dense = ConvInteger <pads = [1, 2, 0, 1]> (image, full, high)
narrow = QLinearConv <pads = [1, 1, 1, 1], strides = [2, 2]> (image, 0.5, low, even, steps, none, 64.0, nine, bias)
deep = ConvInteger <pads = [2, 2, 2, 2], group = 19> (image, each, high)
thin = QLinearConv <pads = [1, 1, 1, 1], group = 19> (image, 0.5, nine, small, 0.25, none, 64.0, low)
long = MatMulInteger (rows, tall, high)
mild = MatMulInteger (rows, seven, low)
short = QLinearMatMul (rows, 0.5, low, level, 0.0003, none, 1.0, nine)
"""
SHAPES = {"image": (1, 19, 5, 7), "rows": (5, 301)}


def _weights(rng, shape, axis, least):
    """The first two channels hold the extremes. Without -128, older cores sum pairs in 16 bits."""
    values = rng.integers(least, 128, shape, "i1")
    np.moveaxis(values, axis, 0)[0], np.moveaxis(values, axis, 0)[1] = least, 127
    return values


def _constants():
    rng = np.random.default_rng(0)
    return {
        "full": _weights(rng, (7, 19, 3, 3), 0, -128),
        "even": _weights(rng, (21, 19, 3, 3), 0, -127),
        "each": _weights(rng, (19, 1, 5, 5), 0, -128),
        "small": _weights(rng, (19, 1, 3, 3), 0, -127),
        "tall": _weights(rng, (301, 13), 1, -128),
        "level": _weights(rng, (301, 35), 1, -127),
        "seven": _weights(rng, (301, 9), 1, -128) >> 1,
        "steps": rng.uniform(0.01, 0.05, 21).astype("f4"),
        "bias": rng.integers(-9999, 9999, 21, "i4"),
        **{
            name: np.int8(n) for name, n in {"low": -128, "high": 127, "nine": 9, "none": 0}.items()
        },
    }


def input_sets():
    rng = np.random.default_rng(1)
    yield {name: rng.integers(-128, 128, shape, "i1") for name, shape in SHAPES.items()}
    for extreme in (-128, 127):
        yield {name: np.full(shape, extreme, "i1") for name, shape in SHAPES.items()}


def save(path):
    write(path, TEXT, 13, next(input_sets()), _constants())
    return path


def _convolved(image, zero, weights, pads, stride=1):
    top, left, bottom, right = pads
    image = np.pad(image[0].astype("i8") - zero, [(0, 0), (top, bottom), (left, right)])
    outputs, depth, height, width = weights.shape
    sums = np.zeros((outputs, image.shape[1] - height + 1, image.shape[2] - width + 1), "i8")
    for o, y, x in itertools.product(*map(range, sums.shape)):
        channels = image if depth > 1 else image[o : o + 1]
        sums[o, y, x] = (channels[:, y : y + height, x : x + width] * weights[o]).sum()
    return sums[None, :, ::stride, ::stride]


def _rounded(sums, multiplier, zero):
    return (np.rint(sums.astype("f4") * np.float32(multiplier)) + zero).clip(-128, 127).astype("i1")


def answers(inputs):
    c, image, rows = _constants(), inputs["image"], inputs["rows"].astype("i8")
    narrow = _convolved(image, -128, c["even"], (1, 1, 1, 1), 2) + c["bias"][:, None, None]
    return {
        "dense": _convolved(image, 127, c["full"], (1, 2, 0, 1)).astype("i4"),
        "narrow": _rounded(narrow, c["steps"][:, None, None] / 128, 9),
        "deep": _convolved(image, 127, c["each"], (2, 2, 2, 2)).astype("i4"),
        "thin": _rounded(_convolved(image, 9, c["small"], (1, 1, 1, 1)), 1 / 512, -128),
        "long": ((rows - 127) @ c["tall"]).astype("i4"),
        "mild": ((rows + 128) @ c["seven"]).astype("i4"),
        "short": _rounded((rows + 128) @ c["level"], np.float32(0.0003) / 2, 9),
    }


def assert_exact(outputs, inputs):
    for name, right in answers(inputs).items():
        np.testing.assert_array_equal(outputs[name], right, name, strict=True)
