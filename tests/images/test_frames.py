"""A camera's frames as a model's input, held to OpenCV's conversions."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remote_tune import Error, UsageError, compare_model, export_library, load_model, run_model
from remote_tune.images.conversion import to_frame
from remote_tune.images.frames import FORMATS, Frame
from remote_tune.schedules.procedures import frames
from tests.support import lite
from tests.support.cores import on_core
from tests.support.deployment import python_module
from tests.support.farm import called
from tests.support.networks import Network, small_classifier
from tests.support.pictures import TO_RGB, fitted, picture


def noise(text):
    return np.random.default_rng(0).integers(0, 256, Frame.parse(text).shape, np.uint8)


def by_opencv(data, text, width, height, fit="stretch"):
    kind = text.partition(":")[0]
    return fitted(data if kind == "rgb" else cv2.cvtColor(data, TO_RGB[kind]), width, height, fit)


def assert_as_opencv(session, folder, text, width, height, fit, is_planar):
    shape = [1, 3, height, width] if is_planar else [1, height, width, 3]
    path = Network(x=shape).save(folder / "same.onnx", y="x")
    model, data = load_model(path, image={"x": text}, fit=fit, std=1), noise(text)
    (ours,) = run_model(session, model, {"x": data}).outputs["y"]
    right = by_opencv(data, text, width, height, fit)[0]
    np.testing.assert_allclose(ours.transpose(1, 2, 0) if is_planar else ours, right, atol=1.5)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_each_format_gives_opencvs_values(request, tmp_path, device, kind):
    session = request.getfixturevalue(device)
    assert_as_opencv(session, tmp_path, f"{kind}:54x38", 21, 16, "letterbox", kind != "nv21")


@settings(max_examples=25)
@given(
    st.sampled_from(list(FORMATS)),
    st.tuples(st.integers(2, 40), st.integers(2, 40), st.integers(4, 50), st.integers(4, 50)),
    st.sampled_from(["stretch", "letterbox", "crop"]),
    st.booleans(),
)
def test_any_sizes_give_opencvs_values(cpu, tmp_path_factory, kind, sides, fit, is_planar):
    text, folder = f"{kind}:{2 * sides[0]}x{2 * sides[1]}", tmp_path_factory.mktemp("frames")
    assert_as_opencv(cpu, folder, text, *sides[2:], fit, is_planar)


@pytest.mark.emulated
@pytest.mark.parametrize("core", ["cortex-a53", "cortex-a15"])
def test_arm_cores_give_opencvs_values(tmp_path, core):
    path, text = Network(x=[1, 3, 16, 21]).save(tmp_path / "same.onnx", y="x"), "nv12:54x38"
    _, (ours,) = on_core(
        core, load_model(path, image={"x": text}, std=1), [{"x": noise(text)}], tmp_path
    )
    right = by_opencv(noise(text), text, 21, 16)[0]
    np.testing.assert_allclose(ours["y"][0].transpose(1, 2, 0), right, atol=1.5)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_photo_becomes_the_frame_that_shows_it(kind):
    rgb = cv2.blur(picture(96, 64), (9, 9))
    shown = by_opencv(to_frame(rgb, Frame(kind, 96, 64)), kind, 96, 64)[0]
    right = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)[..., None] if kind == "gray" else rgb
    assert np.abs(shown - right.astype(float)).mean() < 3


def test_an_export_takes_frames_and_says_where_they_lie(cpu, tmp_path):
    terms = {"image": {"IMAGE": " NV12: 64 X 36"}, "fit": "letterbox", "mean": 100, "std": 60}
    path, data = small_classifier(tmp_path / "m.onnx"), noise("nv12:64x36")
    exported = export_library(load_model(path, **terms), tmp_path / "out", cpu)
    assert "'image' takes frames of nv12:64x36: scale 0.25, 0.25; offset 0, 3" in str(exported)
    canvas, scale, offset = by_opencv(data, "nv12", 16, 16, "letterbox")
    with python_module(exported.folder).Model() as model:
        tensor, scores = model.inputs["image"], model(data)["scores"]
    assert (tensor.shape, tensor.frame_scale, tensor.frame_offset) == ((54, 64), scale, offset)
    facts = json.loads((exported.folder / "program.json").read_text())["frames"]["image"]
    assert facts == {"frame": "nv12:64x36", "scale": [*scale], "offset": [*offset]}
    image = ((canvas - 100.0) / 60).transpose(2, 0, 1)[None].astype("f4")
    right = run_model(cpu, load_model(path), {"image": image}).outputs["scores"]
    np.testing.assert_allclose(scores, right, atol=1e-3)


def test_a_quantised_input_takes_frames(cpu, tmp_path):
    net = lite.Net()
    x = net.input(np.zeros((1, 9, 11, 3), np.uint8), 1 / 128, 128, name="x")
    path = net.save(tmp_path / "m.tflite", net.op("DEQUANTIZE", x, to="float32", name="y"))
    model, data = (
        load_model(path, image={"x": "yuyv:20x14"}, mean=100, std=200),
        noise("yuyv:20x14"),
    )
    right = (by_opencv(data, "yuyv", 11, 9)[0] - 100.0) / 200
    np.testing.assert_allclose(
        run_model(cpu, model, {"x": data}).outputs["y"][0], right, atol=0.012
    )


def test_the_check_sees_a_wrong_conversion(cpu, tmp_path, monkeypatch):
    right = frames._colours
    monkeypatch.setattr(frames, "_colours", lambda k, y, u, v: right(k, y, v, u))
    monkeypatch.setenv("REMOTE_TUNE_HOME", str(tmp_path))  # for a cache of its own
    model = load_model(small_classifier(tmp_path / "m.onnx"), image={"image": "nv12:22x18"})
    with pytest.raises(Error, match="wrong_result"):
        run_model(cpu, model)


def test_compare_gives_the_runtime_the_converted_frame(cpu, tmp_path):
    model = load_model(small_classifier(tmp_path / "m.onnx"), image={"image": "bgr:32x24"})
    assert "our time includes converting frames" in str(compare_model(cpu, model))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "--image x=nv12:16x10 --input small.yuv",
            "small.yuv has 100 bytes, and a frame of nv12:16x10 has 240",
        ),
        (
            "--image x=nv12:16x10 --input small.npy",
            "small.npy is 10x10, and a frame of nv12:16x10 is 15x16",
        ),
        (
            "--image x=rgb:16x10 --input small.png",
            "small.png is 10x10, and 'x' takes frames of rgb:16x10",
        ),
        ("--image x=nv12:16x9", "nv12 needs an even width and height"),
        ("--image x=i420:16x10", "The formats are rgb, bgr, gray, nv12, nv21, yuyv"),
        ("--image x=rgb:99999x10", "must be from 4 to 16,384"),
        ("--image z=rgb:16x10", "the model has no input 'z'"),
        ("--image x=rgb:16x10 --for onnxruntime", "a drop-in keeps the model's own inputs"),
    ],
)
def test_a_wrong_frame_gets_one_line(tmp_path, words, message):
    Network(x=[1, 3, 8, 8]).save(tmp_path / "m.onnx", y="x")
    (small := np.zeros((10, 10), np.uint8)).tofile(tmp_path / "small.yuv")
    np.save(tmp_path / "small.npy", small), cv2.imwrite(tmp_path / "small.png", small)
    done = called("export", "m.onnx", "--profile=rk3588", "-o", "out", *words.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1


def test_frames_need_one_shape(tmp_path):
    path = Network(x=[1, 3, 8, "w"]).save(tmp_path / "m.onnx", y="x")
    with pytest.raises(UsageError, match="needs one shape"):
        load_model(path, {"x": (1, 3, 8, (4, 32))}, image={"x": "rgb:8x8"})
