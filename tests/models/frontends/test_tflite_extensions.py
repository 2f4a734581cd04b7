"""StableHLO's and MediaPipe's operators. LiteRT lacks many, whose values are worked out here."""

import struct

import numpy as np
import pytest

from remote_tune import load_model
from tests.support import lite
from tests.support.generated import difference, outputs_of
from tests.support.lite import DEVICES, Form, Net

LESS, GREATER_EQUAL = 5, 2  # directions of a comparison


def region(net, kind, count=2, order=(0, 1), **options):
    """A graph of one operator; or with none, one that gives its second input."""
    inner = Net(net)
    given = [inner.input(np.float32(0)) for _ in range(count)]
    result = inner.op(kind, *(given[n] for n in order), **options) if kind else given[1]
    return inner.ending(result).number


def stablehlo_in_litert(n):
    x, starts = n.normal(4, 5, 3), n.input(np.int32([[1, 0], [2, 3], [1, 0]]))
    edges = {"edgePaddingLow": [1, -1, 0], "edgePaddingHigh": [0, 2, -1]}
    yield n.op("STABLEHLO_PAD", x, 7.0, interiorPadding=[0, 1, 2], **edges)
    yield n.op(
        *("STABLEHLO_GATHER", x, starts),
        offsetDims=[1, 2],
        collapsedSliceDims=[0],
        startIndexMap=[0, 1],
        indexVectorDim=1,
        sliceSizes=[1, 3, 2],
        to=Form(shape=[3, 3, 2]),
    )
    for kind in ("STABLEHLO_ADD", None):
        yield n.op(
            *("STABLEHLO_SCATTER", x, starts, n.normal(3, 2, 3)),
            updateWindowDims=[1, 2],
            insertedWindowDims=[0],
            indexVectorDim=1,
            scatterDimsToOperandDims=[0, 1],
            updateComputationSubgraphIndex=region(n, kind),
        )
    yield n.op(
        *("STABLEHLO_REDUCE_WINDOW", x, -1.0),
        windowDimensions=[2, 3, 1],
        windowStrides=[2, 1, 1],
        baseDilations=[1, 2, 1],
        windowDilations=[1, 2, 1],
        padding=[1, 0, 0, 2, 0, 0],
        bodySubgraphIndex=region(n, "STABLEHLO_MAXIMUM"),
    )
    yield n.op(
        "REDUCE_WINDOW", x, 0.5, *np.int64([[2, 2, 1], [1, 2, 1], [2, 1, 1]]), reduceFunction=1
    )
    for algorithm, dtype, size in (
        (1, "uint32", 2),
        (1, "int64", 3),
        (2, "int32", 2),
        (2, "uint64", 2),
    ):
        state = n.input(n.rng.integers(0, 1 << 63, size, "u8"))
        forms = [Form("uint64", shape=[size]), Form(dtype, shape=[3, 3])]
        yield from n.op("STABLEHLO_RNG_BIT_GENERATOR", state, algorithm=algorithm, to=forms)


def mediapipe_in_litert(n):
    """XNNPACK runs these, where the file has their results' shapes."""
    x, small, large = n.normal(1, 4, 6, 3), Form(shape=[1, 2, 2, 3]), Form(shape=[1, 4, 6, 3])
    pooling = struct.pack("<10i", 2, 3, 2, 3, 2, 0, 0, 0, 0, 0)
    best, places = n.op("MaxPoolingWithArgmax2D", x, custom=pooling, to=[small, small])
    yield n.op("MaxUnpooling2D", best, places, custom=pooling, to=large)
    for padding, sizes in ((1, [8, 12]), (2, [9, 14])):
        operands, result = (x, n.weight(2, 3, 4, 3), n.weight(2)), Form(shape=[1, *sizes, 2])
        options = struct.pack("<3i", padding, 2, 2)
        yield n.op("Convolution2DTransposeBias", *operands, custom=options, to=result)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [stablehlo_in_litert, mediapipe_in_litert])
def test_against_litert(request, tmp_path, family, device):
    net = Net()
    path = net.save(tmp_path / "m.tflite", *family(net))
    outputs = outputs_of(request.getfixturevalue(device), load_model(path), net.inputs)
    for name, right in lite.answer(path.read_bytes(), net.inputs).items():
        np.testing.assert_allclose(outputs[name], right, 0, 1e-5, err_msg=name, strict=True)


def stablehlo(n):
    x, y, whole = n.normal(2, 3, 4), n.normal(2, 3, 4), n.input(np.int32([-7, 5, 9]))
    (a, b), one = (n.inputs[t.name] for t in (x, y)), n.input(np.int32(1))

    def op(kind, *inputs, **options):
        return n.op(f"STABLEHLO_{kind}", *inputs, **options)

    yield op("CBRT", op("SUBTRACT", x, y)), np.cbrt(a - b)
    yield op("REMAINDER", x, y), np.fmod(a, b)
    yield op("SHIFT_LEFT", op("OR", whole, [2, 2, 2]), [1, 32, 0]), [-10, 0, 11]
    yield op("CLAMP", -0.5, x, y, to="float32"), np.minimum(np.maximum(a, -0.5), b)
    is_larger = op("COMPARE", x, y, comparisonDirection=GREATER_EQUAL, to="bool")
    yield op("SELECT", is_larger, x, y, to="float32"), np.maximum(a, b)
    spread = op("BROADCAST_IN_DIM", whole, broadcastDimensions=[0], to=Form("int32", shape=[3, 2]))
    yield op("CONVERT", spread, to="float32"), [[-7, -7], [5, 5], [9, 9]]
    turned = op("TRANSPOSE", op("CONCATENATE", x, y, dimension=1), permutation=[2, 0, 1])
    yield (
        op("RESHAPE", turned, to=Form(shape=[8, 6])),
        np.hstack([a, b]).transpose(2, 0, 1).reshape(8, 6),
    )
    yield (
        op("SLICE", x, startIndices=[1, 0, 1], limitIndices=[2, 3, 4], strides=[1, 2, 2]),
        a[1:, ::2, 1::2],
    )
    yield op("DYNAMIC_SLICE", x, one, one, 9, sliceSizes=[2, 1, 2]), a[:, 1:2, 2:]
    yield op("DYNAMIC_UPDATE_SLICE", whole, [0], one), [-7, 0, 9]
    yield op("IOTA", iotaDimension=0, to=Form(shape=[2, 2])), [[0, 0], [1, 1]]
    yield op("CUSTOM_CALL", x, callTargetName="Sharding"), a
    adding = region(n, "STABLEHLO_ADD")
    yield op("REDUCE", x, 2.0, dimensions=[0, 2], bodySubgraphIndex=adding), a.sum((0, 2)) + 2
    falling = region(n, "STABLEHLO_COMPARE", 4, (1, 0), comparisonDirection=LESS, to="bool")
    _, moved = op("SORT", x, y, dimension=1, comparatorSubgraphIndex=falling, to=["float32"] * 2)
    yield moved, np.take_along_axis(b, np.argsort(-a, 1), 1)
    axes = {f"{side}BatchingDimensions": [1] for side in ("lhs", "rhs")}
    axes |= {f"{side}ContractingDimensions": [0] for side in ("lhs", "rhs")}
    yield op("DOT_GENERAL", x, y, **axes), np.einsum("kbi,kbj->bij", a, b)
    axes = {"inputFeatureDimension": 1, "kernelInputFeatureDimension": 1, "outputBatchDimension": 1}
    axes |= {f"{side}SpatialDimensions": [2] for side in ("input", "kernel", "output")}
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (0, 0), (2, 1)]), 4, 2)
    convolved = op("CONVOLUTION", x, b, windowStrides=[2], padding=[2, 1], **axes)
    yield convolved, np.einsum("ncwt,oct->onw", windows[:, :, ::2], b)
    branches = [region(n, kind) for kind in ("STABLEHLO_ADD", "STABLEHLO_MULTIPLY", None)]
    yield op("CASE", one, x, y, branchSubgraphIndices=branches, to="float32"), a * b


def mediapipe(n):
    """Points 0 and 1 run down the picture, so a crop along them is turned by a right angle."""
    points = n.input(np.float32([[[3, 1, 7], [3, 5, 8], [1, 3, 9], [0, 0, 0]]]))
    options = {"left_rotation_idx": 0, "right_rotation_idx": 1, "subset_idxs": [0, 1, 2]}
    options |= {"output_width": 4, "output_height": 2, "scale_x": 1.0, "scale_y": 0.5}
    matrix = n.op("Landmarks2TransformMatrix", points, custom=options, version=2)
    yield matrix, [[[0, -0.5, 0, 2.5], [1, 0, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]]
    moved = [[[2, 4, 7], [0, 4, 8], [1, 2, 9], [2.5, 1, 0]]]
    yield n.op("TransformLandmarks", points, matrix, version=2), moved
    picture = n.input((np.arange(5)[:, None] * 10 + np.arange(3)).astype("f4")[None, ..., None])
    sizes = {"output_width": 6, "output_height": 2}
    crop = n.op("TransformTensorBilinear", picture, matrix, custom=sizes, version=2)
    rows = n.op("RESHAPE", crop, [2, 6])
    yield n.op("GATHER", rows, [0, 2, 5], axis=1), [[11.75, 31.75, 0], [11.25, 31.25, 0]]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [stablehlo, mediapipe])
def test_against_known_values(request, tmp_path, family, device):
    net = Net()
    expected = dict(family(net))
    path = net.save(tmp_path / "m.tflite", *expected)
    outputs = outputs_of(request.getfixturevalue(device), load_model(path), net.inputs)
    for tensor, right in expected.items():
        assert (
            difference(outputs, {tensor.name: np.asarray(right, tensor.form.dtype)}, 1e-5) is None
        )
