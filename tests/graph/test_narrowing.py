"""Weights that float16 holds exactly take half the memory, and give the same values."""

import numpy as np
import pytest

from remote_tune import load_model
from remote_tune.lowering import narrowing
from remote_tune.lowering.compiling import compile_model
from remote_tune.tuning.model.choices import compile_best
from tests.support import mesa
from tests.support.cores import on_core
from tests.support.generated import difference, outputs_of
from tests.support.onnx_graphs import answer
from tests.support.onnx_text import write
from tests.support.variants import rusticl_session, variants

TEXT = "y = MatMul(x, exact)\nz = Gemm <transB=1> (x, turned)\nu = MatMul(x, almost)"
SHAPE = 200, 72


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(narrowing, "LEAST_BYTES", 0)


def products(path, rows=3, declared=None):
    rng = np.random.default_rng(0)
    sizes = 10.0 ** rng.integers(-7, 1, SHAPE[1])  # some columns are all subnormal
    exact = (rng.normal(size=SHAPE) * sizes).astype("f2").astype("f4")
    almost = exact.copy()
    almost[-1, -1] = np.pi
    constants = {"exact": exact, "turned": -exact.T.copy(), "almost": almost}
    inputs = {"x": rng.normal(size=(rows, SHAPE[0])).astype("f4")}
    return write(path, TEXT, inputs=inputs, constants=constants, declared=declared)


def stored(compiled):
    return sorted(x.dtype.name for x in compiled.constants.values() if x.size > 1000)


def assert_each_column_is_right(outputs, path, inputs):
    for name, right in answer(path, inputs).items():
        sizes = abs(right).max(0)
        np.testing.assert_allclose(outputs[name] / sizes, right / sizes, atol=1e-4, err_msg=name)


def test_only_exact_weights_are_narrowed(cpu, tmp_path):
    inputs, model = products(path := tmp_path / "m.onnx"), load_model(path)
    assert stored(compile_best(model, cpu.target)) == ["float16", "float16", "float32"]
    assert_each_column_is_right(outputs_of(cpu, model, inputs), path, inputs)


@pytest.mark.parametrize(("most", "dtypes"), [(8, 2), (4000, 1)])
def test_entry_points_agree_and_store_each_weight_once(cpu, tmp_path, most, dtypes):
    inputs = products(path := tmp_path / "m.onnx", declared={"x": ["rows", SHAPE[0]]})
    model = load_model(path, dims={"rows": (1, most)})
    kinds = stored(compile_best(model, cpu.target))
    assert (len(kinds), len(set(kinds))) == (3, dtypes)
    assert (
        difference(outputs_of(cpu, model.entry_for(inputs), inputs), answer(path, inputs)) is None
    )


@pytest.mark.emulated
def test_an_arm_core_widens_them(tmp_path):
    inputs, model = products(path := tmp_path / "m.onnx"), load_model(path)
    assert_each_column_is_right(
        on_core("cortex-a53", model, [inputs], tmp_path)[1][0], path, inputs
    )


@pytest.mark.emulated
def test_every_kind_of_opencl_kernel_widens_them(tmp_path):
    inputs, model = products(path := tmp_path / "m.onnx", 1), load_model(path)
    with rusticl_session() as session:
        each = {x: list(variants(x, session.target)) for x in model.workloads}
        for n in range(max(map(len, each.values()))):
            chosen = {x: (own[n % len(own)], True) for x, own in each.items()}
            compiled = compile_model(model, session.target, chosen.__getitem__)
            assert stored(compiled).count("float16") == 2
            done = session.execute(compiled.program, inputs | compiled.constants, samples=1)
            assert_each_column_is_right(done.outputs, path, inputs)


@pytest.mark.emulated
def test_mesa_compiles_them_for_midgard(tmp_path):
    products(path := tmp_path / "m.onnx")
    program = compile_best(load_model(path), mesa.target_for("T860")).program
    assert mesa.compile_all("T860", [program], tmp_path)[0]["problems"] == []
