"""Large weights are mapped, on the host and on the board. Here a few megabytes count as large."""

import shutil
import subprocess

import onnx
import pytest

from remote_tune import Error, export_library, load_model, spilling
from tests.support.cores import on_core
from tests.support.deployment import python_module
from tests.support.networks import assert_agrees
from tests.support.onnx_text import write

TEXT = "hidden = MatMul(x_2x500, wa_500x600)\nbent = Tanh(hidden)\ny = MatMul(bent, wb_600x301)"


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(spilling, "LARGE_BYTES", 1 << 20)
    inputs = write(path := tmp_path / "m.onnx", TEXT)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data")
    return path, inputs


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_weights_follow_the_library_and_survive_a_strip(request, tmp_path, large, device):
    (path, inputs), session = large, request.getfixturevalue(device)
    model = load_model(path)
    assert not any(x.flags.owndata or x.flags.writeable for x in model.constants.values())
    for _ in range(2):  # the second replaces the first
        export_library(model, tmp_path, session)
    library = tmp_path / "libmodel.so"
    assert b".weights" in library.read_bytes()
    subprocess.run([shutil.which("strip"), library], check=True)
    with python_module(tmp_path).Model() as ours:
        assert_agrees(path, inputs, ours.run(inputs))


@pytest.mark.emulated
@pytest.mark.parametrize("core", ["cortex-a76", "cortex-a15"])
def test_an_arm_board_maps_them(tmp_path, large, core):
    path, inputs = large
    assert_agrees(path, inputs, on_core(core, load_model(path), [inputs], tmp_path)[1][0])


def test_a_model_too_large_for_the_board_gets_one_error(tmp_path):
    write(path := tmp_path / "m.onnx", TEXT)
    (profile := tmp_path / "board.toml").write_text(
        'description = "small"\nmemory_mb = 2\n[cpu]\narch = "aarch64"\nfeatures = ["asimd"]\n'
        'clusters.big = { name = "cortex-a53", cores = [0] }\n'
    )
    with pytest.raises(
        Error, match=r"has 1 MiB of weights, and .* allows 1 MiB: use a smaller model"
    ):
        export_library(load_model(path), tmp_path / "out", str(profile), device="cpu")
    assert not list(tmp_path.glob("out/*"))
