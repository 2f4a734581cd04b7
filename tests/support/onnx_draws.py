"""What a generated ONNX graph is drawn from."""

import math

from tests.support import common_draws
from tests.support.sketches import Draws

DRAWS = Draws(common_draws.DRAWS)
draw = DRAWS.add


def _axis(s, x):
    return s.randrange(-x.rank if s.opset >= 11 else 0, x.rank)


def _some_axes(s, x):
    return sorted(s.sample(range(x.rank), s.randint(1, min(x.rank, 3))))


def _window(s, count, dilates=True):
    kernel = [s.choice([1, 1, 2, 3, 3, 3, 4, 5]) for _ in range(count)]
    kernel = kernel[:1] * count if s.maybe() else kernel
    window = {"kernel_shape": kernel}
    if s.maybe():
        window["strides"] = [s.randint(1, 3) for _ in kernel]
    if s.maybe(0.25):
        return window | {"auto_pad": s.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    if dilates and s.maybe(0.25):
        window["dilations"] = [s.randint(1, 3) for _ in kernel]
    pads = [size // 2 if s.maybe(0.7) else s.randrange(size) for size in kernel * 2]
    return window | ({"pads": pads} if s.maybe(0.8) else {})


def _filters(s, x):
    """A window, the groups, and each group's inputs and outputs."""
    divisors = [n for n in range(1, x.shape[1] + 1) if x.shape[1] % n == 0]
    groups = s.choice([1, 1, x.shape[1], s.choice(divisors)])
    outputs = s.size(24) if groups == 1 else s.choice([1, 1, 2, 3])
    return _window(s, x.rank - 2), groups, x.shape[1] // groups, outputs


@draw(10)
def convolution(s, x):
    if x.rank < 3:
        return None
    window, groups, inputs, outputs = _filters(s, x)
    kernel = window["kernel_shape"]
    scale = 1.5 / math.sqrt(inputs * math.prod(kernel))
    weight = s.weight(groups * outputs, inputs, *kernel, scale=scale)
    weight = s.input(weight.shape) if s.maybe(0.05) else weight
    bias = s.weight(groups * outputs) if s.maybe() else None
    return s.op("Conv", x, weight, bias, group=groups, **window)


@draw(1)
def padded_convolution(s, x):
    """As models that come from TensorFlow have it."""
    if x.rank != 4:
        return None
    pads = [s.randint(0, 2) * (axis > 1) for axis in [*range(4)] * 2]
    return convolution(s, s.listed("Pad", x, 11, pads=pads))


@draw(3)
def transposed_convolution(s, x):
    if x.rank < 3:
        return None
    window, groups, inputs, outputs = _filters(s, x)
    kernel, strides = window["kernel_shape"], window.get("strides", [1] * (x.rank - 2))
    if s.maybe(0.3):
        window["output_padding"] = [s.randrange(stride) for stride in strides]
    elif s.maybe(0.2):
        window.pop("pads", None)
        sizes = zip(x.shape[2:], strides, kernel, strict=True)
        window["output_shape"] = [(n - 1) * step + k - s.randrange(k) for n, step, k in sizes]
    weight = s.weight(x.shape[1], outputs, *kernel, scale=1 / math.sqrt(inputs))
    bias = s.weight(groups * outputs) if s.maybe() else None
    return s.op("ConvTranspose", x, weight, bias, group=groups, **window)


@draw(5)
def pool(s, x):
    if x.rank < 3:
        return None
    if s.maybe(0.2):
        return s.op(s.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
    kind = s.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"])
    window = _window(s, x.rank - 2)
    if s.maybe(0.3):
        window["ceil_mode"] = 1
    if kind == "AveragePool":
        window["count_include_pad"] = s.randint(0, 1)
    # ONNX Runtime makes up a window where none fits.
    dilations = window.get("dilations", [1] * (x.rank - 2))
    spans = zip(x.smallest[2:], window["kernel_shape"], dilations, strict=True)
    return s.op(kind, x, **window) if all(n > (k - 1) * d for n, k, d in spans) else None


@draw(6)
def product(s, x):
    depth, columns = x.shape[-1], s.size()
    if x.rank == 2 and s.maybe():
        turned = s.randint(0, 1)
        weight = s.weight(*(depth, columns)[:: -1 if turned else 1], scale=depth**-0.5)
        bias = s.weight(*s.choice([(columns,), (1, columns), (x.shape[0], 1), ()]))
        return s.op("Gemm", x, weight, bias, transB=turned, alpha=s.choice([1.0, 0.5]), beta=1.5)
    if x.rank > 1 and s.maybe(0.15):
        return s.op("MatMul", s.weight(columns, x.shape[-2]), x)
    if x.rank > 1 and s.maybe(0.15):
        equation = s.choice(["...ij,...kj->...ik", "...ij,...ik->...kj", "...ij,...ij->...j"])
        return s.op("Einsum", x, s.like(x), equation=equation)
    batch = [size if s.maybe(0.7) else 1 for size in x.shape[:-2]] if s.maybe(0.4) else []
    shape = (*batch, depth, columns) if s.maybe(0.9) else (depth,)
    other = s.input(shape) if s.maybe(0.3) else s.weight(*shape, scale=depth**-0.5)
    return s.op("MatMul", x, other)


@draw(2)
def attention(s, x):
    if x.rank < 2:
        return None
    keys = s.op("Transpose", s.like(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    scores = s.op(s.choice(["Div", "Mul"]), s.op("MatMul", x, keys), s.constant(s.uniform(0.5, 2)))
    scores = s.op("Add", scores, s.input([x.shape[-2]])) if s.maybe() else scores
    return s.op("MatMul", s.op("Softmax", scores, axis=x.rank - 1), s.like(x))


@draw(1)
def self_attention(s, x):
    if x.rank < 2:
        return None
    width = s.choice([8, 16])
    query, keys, values = (s.op("MatMul", x, s.weight(x.shape[-1], width)) for _ in range(3))
    keys = s.op("Transpose", keys, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return s.op("MatMul", s.op("Softmax", s.op("MatMul", query, keys), axis=x.rank - 1), values)


@draw(1)
def grouped_attention(s, x):
    """Each head of keys and values serves several of the query's."""
    if x.rank not in (3, 4):
        return None
    (*batch, heads, length, width), group = x.shape, s.randint(2, 3)

    def repeated(y):
        y = s.listed("Reshape", y, 5, shape=[*batch, heads, 1, length, width])
        y = s.listed("Expand", y, 8, shape=[group, 1, 1])
        return s.listed("Reshape", y, 5, shape=[*batch, heads * group, length, width])

    query = s.input([*batch, heads * group, s.choice([1, length]), width])
    keys = s.op("Transpose", repeated(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    keys = s.op("Mul", keys, s.constant(s.uniform(0.2, 1))) if s.maybe() else keys
    shares = s.op("Softmax", s.op("MatMul", query, keys), axis=x.rank - 1)
    return s.op("MatMul", shares, repeated(s.like(x)))


@draw(9)
def activation(s, x):
    plain = "Relu Relu Relu Sigmoid Tanh Erf Neg Abs Exp Softplus Softsign HardSwish Mish Gelu Sin"
    if s.maybe(0.6):
        return s.op(s.choice(plain.split()), x)
    if s.maybe():
        kind = s.choice(["LeakyRelu", "Elu", "Selu", "HardSigmoid", "Celu", "ThresholdedRelu"])
        return s.op(kind, x, alpha=s.uniform(0.1, 1.5))
    if s.maybe():
        return s.op("Mul", x, s.op(s.choice(["Sigmoid", "HardSigmoid"]), x))
    low, high = s.choice([0.0, -0.5]), s.choice([6.0, 0.75])
    if s.opset < 11:
        return s.op("Clip", x, min=low, max=high)
    return s.op("Clip", x, s.constant(low) if s.maybe(0.8) else None, s.constant(high))


@draw(9)
def arithmetic(s, x):
    kind = s.choice(["Add", "Add", "Add", "Mul", "Mul", "Sub", "Div", "Max", "Min", "PRelu"])
    shape = [size if s.maybe() else 1 for size in x.shape][s.randint(0, x.rank) :]
    other = s.choice([s.like, s.like, lambda _: s.weight(*shape), lambda _: s.input(shape)])(x)
    if kind == "Div":
        other = s.op("Sqrt", s.op("Add", s.op("Pow", other, s.constant(2)), s.constant(0.5)))
    if s.maybe(0.1):
        return s.op("Where", s.op(s.choice(["Less", "Greater"]), x, other), x, s.like(x))
    return s.op(kind, *([x, other] if kind == "PRelu" or s.maybe(0.7) else [other, x]))


@draw(1)
def twice(s, x):
    """As exporters write a subexpression that the source repeats."""
    kind = s.choice(["Tanh", "Sigmoid", "Abs"])
    return s.op("Add", s.op("Softmax", s.op(kind, x), axis=x.rank - 1), s.op(kind, x))


@draw(4)
def transpose(s, x):
    return s.op("Transpose", x, perm=s.sample(range(x.rank), x.rank))


@draw(4)
def reshape(s, x):
    if s.maybe(0.15):
        return s.op("Flatten", x, axis=_axis(s, x))
    if s.maybe(0.15):
        return s.listed("Unsqueeze", x, 13, axes=[s.randint(0, x.rank)])
    if 1 in x.shape and s.maybe(0.15):
        return s.listed("Squeeze", x, 13, axes=[x.shape.index(1)])
    if x.rank == 4 and s.maybe(0.3):
        mode = {"mode": s.choice(["DCR", "CRD"])} if s.maybe() else {}
        return s.op(s.choice(["DepthToSpace", "SpaceToDepth"]), x, blocksize=2, **mode)
    kept = s.randrange(x.rank)
    sizes, rest = [], math.prod(x.shape[kept:])
    for _ in range(s.randint(0, 4 - min(kept, 3) - 1)):
        sizes.append(s.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= sizes[-1]
    return s.listed("Reshape", x, 5, shape=[*[0] * kept, *sizes, -1])


@draw(4)
def part(s, x):
    axis = _axis(s, x)
    if s.maybe(0.2):
        picks = s.arrays.integers(0, x.shape[axis], s.choice([(), (3,), (2, 2)]))
        return s.op("Gather", x, s.constant(picks, "int64"), axis=axis)
    if x.shape[axis] > 1 and s.maybe(0.35):
        first = s.randrange(1, x.shape[axis])
        parts = s.listed("Split", x, 13, 2, {"axis": axis}, split=[first, x.shape[axis] - first])
        return (
            s.op("Concat", parts[1], s.op("Tanh", parts[0]), axis=axis) if s.maybe() else parts[1]
        )
    axes = _some_axes(s, x)
    steps = [s.choice([1, 1, 1, 2, 3, -1, -2]) if s.opset >= 10 else 1 for _ in axes]
    starts = [s.randrange(-x.shape[axis], x.shape[axis]) for axis in axes]
    ends = [s.choice([99 * step, s.randint(-9, 9)]) for step in steps]
    more = {"steps": steps} if s.opset >= 10 else {}
    return s.listed("Slice", x, 10, starts=starts, ends=ends, axes=axes, **more)


@draw(4)
def join(s, x):
    axis = _axis(s, x)
    if s.maybe(0.15):
        return s.listed("Tile", x, 6, repeats=[s.choice([1, 1, 2, 3]) for _ in x.shape])
    if 1 in x.shape and s.maybe(0.15):
        return s.listed("Expand", x, 8, shape=[3 if size == 1 else 1 for size in x.shape])
    shape = [s.size(8) if n == axis % x.rank else size for n, size in enumerate(x.shape)]
    makers = [s.like, s.like, lambda _: x, lambda _: s.input(shape), lambda _: s.weight(*shape)]
    parts = [x, *(s.choice(makers)(x) for _ in range(s.randint(1, 3)))]
    return s.op("Concat", *s.sample(parts, len(parts)), axis=axis)


@draw(3)
def pad(s, x):
    mode = s.choice(["constant", "constant", "reflect", "edge", "wrap" if s.opset > 18 else "edge"])
    axes = range(2, x.rank) if x.rank > 2 and s.maybe() else _some_axes(s, x)
    least = -1 if mode == "constant" and s.maybe(0.2) else 0
    pads = [
        s.randint(least, min(3, x.shape[n] - (mode == "reflect"))) if n in axes else 0
        for n in [*range(x.rank)] * 2
    ]
    fill = s.choice([0.0, 0.0, 1.5])
    if s.opset < 11:
        return s.op("Pad", x, pads=pads, mode=mode, value=fill)
    return s.op("Pad", x, s.constant(pads, "int64"), s.constant(fill), mode=mode)


@draw(4)
def reduction(s, x):
    keep = {"keepdims": s.choice([1, 1, 0])}
    if s.maybe(0.1):
        return s.op("Cast", s.op(s.choice(["ArgMax", "ArgMin"]), x, axis=_axis(s, x), **keep), to=1)
    kind = s.choice(["Mean", "Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp"])
    since = 13 if kind == "Sum" else 18
    result = s.listed(f"Reduce{kind}", x, since, 1, keep, axes=_some_axes(s, x))
    return s.op("Sub", x, result) if keep["keepdims"] and s.maybe(0.4) else result


@draw(3)
def softmax(s, x):
    return s.op(s.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=_axis(s, x))


@draw(5)
def norm(s, x):
    kind = s.choice(["Batch", "Batch", "Instance", "Layer", "Lp", "Group", "written out", "LRN"])
    axis, channels, epsilon = _axis(s, x), x.shape[1:2], s.choice([1e-5, 1e-2])
    if kind == "written out":
        centred = s.op("Sub", x, s.listed("ReduceMean", x, 18, axes=[-1]))
        variance = s.listed("ReduceMean", s.op("Pow", centred, s.constant(2)), 18, axes=[-1])
        plain = s.op("Div", centred, s.op("Sqrt", s.op("Add", variance, s.constant(epsilon))))
        return s.op("Add", s.op("Mul", plain, s.weight(x.shape[-1])), s.weight(x.shape[-1]))
    if kind == "LRN":
        return s.op("LRN", x, size=s.choice([3, 5]), alpha=0.3, beta=s.uniform(0.5, 1))
    if kind == "Lp":
        return s.op("LpNormalization", x, axis=axis, p=s.randint(1, 2))
    if kind == "Layer" and s.opset >= 17:
        parts = s.weight(*x.shape[axis:]), s.weight(*x.shape[axis:])
        return s.op("LayerNormalization", x, *parts, axis=axis, epsilon=epsilon)
    parts = [s.weight(*channels) for _ in range(3 if kind == "Batch" else 2)]
    if kind == "Batch":
        parts.append(s.constant(s.arrays.uniform(0.5, 2, channels)))
    groups = {"num_groups": s.randint(1, 3)} if kind == "Group" else {}
    is_valid = x.rank > 1 and kind != "Layer"
    return s.op(f"{kind}Normalization", x, *parts, epsilon=epsilon, **groups) if is_valid else None


@draw(4)
def resize(s, x):
    if x.rank != 4:
        return None
    scales = [1, 1, *(s.choice([0.4, 0.5, 0.75, 1, 1.3, 1.5, 2, 2, 2, 3]) for _ in range(2))]
    mode = s.choice(["nearest", "linear", "linear" if s.opset < 11 else "cubic"])
    if s.opset < 11:
        return s.op("Upsample" if s.opset < 10 else "Resize", x, s.constant(scales), mode=mode)
    sources = ["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]
    if s.opset >= 19:
        sources.append("half_pixel_symmetric")
    sources.append("tf_crop_and_resize")
    options = {"mode": mode, "coordinate_transformation_mode": (source := s.choice(sources))}
    if mode == "nearest":
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        options["nearest_mode"] = s.choice(roundings)
    elif s.opset >= 18 and source.endswith("half_pixel") and s.maybe():
        options["antialias"] = 1
    if mode == "cubic":
        options |= {"cubic_coeff_a": s.choice([-0.75, -0.5]), "exclude_outside": s.randint(0, 1)}
    sizes = [*x.shape[:2], s.size(19), s.size(19)]
    region = s.constant([])
    if source == "tf_crop_and_resize":
        region = s.constant([0, 0, 0.23, -0.11, 1, 1, 0.87, 1.13])
        options["extrapolation_value"] = 0.5
    elif s.maybe():
        return s.op("Resize", x, region, s.constant(scales), **options)
    if region.shape != (0,) and (sizes[2] == x.shape[2] or sizes[3] == x.shape[3]):
        return None  # ONNX Runtime ignores the region of an axis that keeps its size
    return s.op("Resize", x, region, s.constant([]), s.constant(sizes, "int64"), **options)


@draw(1)
def quantized(s, x):
    dtype = s.choice(["uint8", "int8"])
    step = abs(x.values).max() / s.choice([40, 100, 200]) * s.uniform(0.9, 1.1)
    scale, zero = s.constant(step), s.constant(s.randint(0, 127), dtype)
    whole = s.op("QuantizeLinear", x, scale, zero)
    if s.maybe(0.3):
        return s.op("DequantizeLinear", whole, scale, zero)
    result = s.constant(step * s.uniform(2, 6)), s.constant(s.randint(30, 100), dtype)
    if x.rank > 2 and s.maybe(0.7):
        window, groups, inputs, outputs = _filters(s, x)
        shape, kind = (groups * outputs, inputs, *window["kernel_shape"]), "QLinearConv"
        count, options = groups * outputs, {"group": groups, **window}
        bias = [s.constant(s.arrays.integers(-999, 999, count), "int32")]
    else:
        shape, kind, options, bias = (x.shape[-1], count := s.size()), "QLinearMatMul", {}, []
    each = [count] if s.maybe() else []
    # Signed weights keep to 7 bits: with 8, ONNX Runtime's sums saturate on x86.
    kinds = [("int8", -63, 64, 0), ("uint8", 0, 256, 128)]
    own, low, high, middle = s.choice(kinds[: 1 + (dtype == "uint8")])
    weight = s.constant(s.arrays.integers(low, high, shape), own)
    steps = s.constant(s.arrays.uniform(0.002, 0.01, each))
    parts = (weight, steps, s.constant(middle, own))
    whole = s.op(kind, whole, scale, zero, *parts, *result, *bias, **options)
    return s.op("DequantizeLinear", whole, *result)
