"""Weights that are quantised in blocks stay packed, and give their runtime's values."""

import itertools
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from remote_tune import UsageError, load_model
from remote_tune.schedules.blocks.centred import CentredTile
from remote_tune.tuning.model.choices import compile_best
from remote_tune.workloads.blocks import BITS, BLOCKS, BlockMatmul
from tests.support.cores import CORES, on_core
from tests.support.decoders import Blocks
from tests.support.generated import difference, outputs_of
from tests.support.lite import Form, Net, filled
from tests.support.onnx_graphs import answer
from tests.support.onnx_text import assert_as_runtime, write
from tests.support.strategies import block_product
from tests.support.variants import rusticl_session

RANDOM = np.random.default_rng(0)
ZEROS = (None, "uint8", "float32")


def products(path, level):
    """Each block size with each number of bits, on odd sizes. Returns the inputs."""
    blocks, text = Blocks(level), ""
    for n, (bits, block) in enumerate(itertools.product(BITS, BLOCKS)):
        depth, columns, rows = (
            2 * block + (0, 5, -3)[n % 3],
            (19, 48, 7)[n % 3],
            (1, 5, 8, 2)[n % 4],
        )
        zeros = ZEROS[n % 2 if level or bits == 8 else n % 3]
        text += blocks.product(f"y{n}", f"x_{rows}x{depth}", depth, columns, bits, block, zeros)
    return write(path, text, constants=blocks.constants)


def assert_packed(path, count=1):
    model = load_model(path)
    assert sum(isinstance(x, BlockMatmul) for x in model.workloads) == count
    assert model.weight_bytes < 1.6 * path.stat().st_size
    return model


def assert_as_float64(model, inputs, outputs):
    layers = [x for x in model.layers if hasattr(x, "workload")]
    assert len(layers) == len(outputs) == len(BITS) * len(BLOCKS)
    for layer in layers:
        given = {name: x.data for name, x in layer.operands.items()}
        given["a"] = inputs["x_{}x{}".format(*layer.workload.a)]
        right = block_product(layer.workload, given)
        ours = outputs[layer.origins[0].name]
        np.testing.assert_allclose(ours, right, atol=1e-5 * abs(right).max(), err_msg=str(layer))


@pytest.mark.parametrize("device", ["cpu", "rk3399"])
def test_every_format_gives_onnx_runtimes_values(request, tmp_path, device):
    inputs = products(path := tmp_path / "m.onnx", 0)
    assert_as_runtime(request.getfixturevalue(device), path, inputs)


@pytest.mark.parametrize("device", ["cpu", "rk3399"])
def test_rounded_activations_give_the_float64_product(request, tmp_path, device):
    inputs, model = products(tmp_path / "m.onnx", 4), load_model(tmp_path / "m.onnx")
    assert {x.activations for x in model.workloads} == {"int8"}
    assert_as_float64(model, inputs, outputs_of(request.getfixturevalue(device), model, inputs))


@pytest.mark.emulated
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("core", CORES)
def test_each_arm_core_gives_the_float64_product(tmp_path, core, level):
    inputs, model = products(tmp_path / "m.onnx", level), load_model(tmp_path / "m.onnx")
    assert_as_float64(model, inputs, on_core(core, model, [inputs], tmp_path)[1][0])


@pytest.mark.emulated
def test_sdot_is_exact_with_float16_scales_even_at_the_largest_sums(tmp_path):
    blocks, text = Blocks(4), ""
    for n, (bits, block) in enumerate(itertools.product(BITS, BLOCKS)):
        text += blocks.product(
            f"y{n}", "x_41x512", 512, 24, bits, block, ZEROS[n % 2 and bits == 4]
        )
    for name, x in blocks.constants.items():
        x[:] = x.astype("f2") if name.endswith("s") else x
        x[:2] = np.reshape([0, 255], (2, 1, 1)) if name.endswith("q") else x[:2]
    inputs = write(path := tmp_path / "m.onnx", text, constants=blocks.constants)
    inputs["x_41x512"][:2] = [[1], [-1]]
    model = load_model(path)
    with mock.patch.object(
        CentredTile, "add_block", autospec=True, side_effect=CentredTile.add_block
    ) as used:
        assert_as_float64(model, inputs, on_core("cortex-a76", model, [inputs], tmp_path)[1][0])
    assert used.call_count == len(BITS) * len(BLOCKS)


def normed(path):
    """Two products of each norm: a token's, and a prompt's of rows that fill no whole tile."""
    blocks, text = Blocks(4), ""
    for rows, zeros in ((1, None), (70, None), (37, "uint8")):
        text += f"n{rows} = LayerNormalization(x_1x{rows}x96, w_96)\n"
        text += "".join(
            blocks.product(f"{y}{rows}", f"n{rows}", 96, 200, zeros=zeros) for y in "yz"
        )
    return write(path, text, constants=blocks.constants)


def assert_norms_are_fused(session, path):
    inputs, model = normed(path), load_model(path)
    compiled = compile_best(model, session.target)
    kinds = [x.kernel.rpartition("_")[0] for x in compiled.program.launches]
    assert "formula" not in kinds
    assert kinds.count("round") <= 3
    # A rounded activation may differ by one step.
    assert difference(outputs_of(session, model, inputs), answer(path, inputs), 3e-3) is None
    return compiled.program


def test_a_gpu_works_out_a_norm_as_it_rounds(rk3399, tmp_path):
    assert_norms_are_fused(rk3399, tmp_path / "m.onnx")


@pytest.mark.emulated
def test_a_malis_dot_product_really_runs(tmp_path):
    with rusticl_session() as session:
        assert "woven" in assert_norms_are_fused(session, tmp_path / "m.onnx").source
        inputs, model = products(tmp_path / "p.onnx", 4), load_model(tmp_path / "p.onnx")
        assert_as_float64(model, inputs, outputs_of(session, model, inputs))


@pytest.mark.parametrize(
    ("dtype", "terms", "scales"),
    [
        (ml_dtypes.int4, "axis=0, block_size=32", (3, 48)),
        (ml_dtypes.uint4, "axis=1", (48,)),
        (np.int8, "axis=0, block_size=64", (2, 48)),
    ],
)
def test_a_dequantised_matrix_stays_packed(cpu, tmp_path, dtype, terms, scales):
    constants = {
        "q": RANDOM.integers(-8, 8, (90, 48)).astype(dtype),
        "s": RANDOM.uniform(0.1, 1, scales).astype("f4"),
        "z": RANDOM.integers(0, 4, scales).astype(dtype),
    }
    text = f"real = DequantizeLinear <{terms}> (q, s, z)\ny = MatMul(x_5x90, real)"
    inputs = write(path := tmp_path / "m.onnx", text, 21, constants=constants)
    steps, zeros = (
        x.astype(float).repeat(int(terms[-2:]), 0)[:90] if x.ndim == 2 else x.astype(float)
        for x in (constants["s"], constants["z"])
    )
    right = inputs["x_5x90"] @ ((constants["q"].astype(float) - zeros) * steps)
    outputs = outputs_of(cpu, assert_packed(path), inputs)
    assert difference(outputs, {"y": right.astype("f4")}, 1e-5) is None


def test_tflites_weights_stay_packed(cpu, tmp_path):
    net, scales = Net(), RANDOM.uniform(0.1, 1, 32).astype("f4")
    x, whole = net.normal(3, 128), RANDOM.integers(-8, 8, (32, 128), "i1")
    nibbles, steps = whole.view("u1").reshape(-1, 2) & 15, RANDOM.random((32, 4)).astype("f2")
    blockwise = net.stored(
        (nibbles[:, 0] | nibbles[:, 1] << 4).tobytes(), Form("int4"), whole.shape
    )
    details = filled("BlockwiseQuantization", scales=net.constant(steps).index, blockSize=32)
    details.zeroPoints = -1
    quantization = filled("QuantizationParameters", detailsType=2, details=details)
    net.graph.tensors[blockwise.index].quantization = quantization
    results = {
        net.op("FULLY_CONNECTED", x, blockwise, None): (
            whole * steps.repeat(32, 1).astype(float)
        ).T,
        net.op("FULLY_CONNECTED", x, net.constant(whole, scales), None): whole.T * scales,
        net.op("BATCH_MATMUL", x, net.constant(whole.T.copy(), 0.5)): whole.T / 2,
    }
    model = assert_packed(net.save(tmp_path / "m.tflite", *results), 3)
    right = {y.name: (net.inputs[x.name] @ w).astype("f4") for y, w in results.items()}
    assert difference(outputs_of(cpu, model, net.inputs), right, 1e-5) is None


def test_a_format_that_is_not_supported_is_named(tmp_path):
    text = (blocks := Blocks()).product("y", "x_1x32", 32, 8, bits=2)
    write(tmp_path / "m.onnx", text, constants=blocks.constants)
    with pytest.raises(UsageError, match="2 bits in blocks of 32"):
        load_model(tmp_path / "m.onnx")
