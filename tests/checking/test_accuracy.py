"""The error over samples: each output and part apart, and few large values count."""

import json

import numpy as np
import pytest

from remote_tune import compare_model, load_model, run_model
from remote_tune.checking.accuracy import Tally
from tests.support import lite, onnx_text
from tests.support.farm import called
from tests.support.networks import runtime_answer, small_classifier
from tests.support.pictures import save_photos


def accuracy(*pairs):
    tally = Tally()
    for ours, right in pairs:
        tally.add({"y": np.asarray(ours)}, {"y": np.asarray(right)}, {})
    return tally.accuracy()


def test_a_few_large_values_among_many_zeros_count():
    right = np.full(1_000_000, 1e-5)
    right[7] = 0.86
    assert accuracy((np.where(right > 0.5, 0, right), right)).error == pytest.approx(1, 1e-3)
    assert accuracy((right * 1.01, right)).error == pytest.approx(0.01)


def test_integers_shapes_and_nans_count():
    assert accuracy(([1, 2, 3, 9], [1, 2, 3, 4])).error == 0.25
    assert accuracy((np.ones((2, 2)), np.ones((3, 2)))).error == 1
    assert accuracy(([np.nan, 1.0], [1.0, 1.0])).to_json()["error"] is None
    assert accuracy(([0.0, 0.0], [0.0, 0.0])).error == 0


def test_a_classifier_says_how_often_its_class_is_the_same():
    assert accuracy(([[1.0, 2.0]], [[1.0, 3.0]]), ([[3.0, 2.0]], [[1.0, 3.0]])).same_class == 0.5
    assert accuracy((np.ones((1, 4, 4)), np.ones((1, 4, 4)))).same_class is None


def test_the_parts_of_an_output_are_found_behind_other_operators(cpu, tmp_path):
    text = """boxes = Mul(x_1x4x6, 640.0)
        scores = Sigmoid(x2_1x2x6)
        both = Concat <axis = 1> (boxes, scores)
        turned = Transpose <perm = [0, 2, 1]> (both)
        y = Add(turned, 1.0)"""
    inputs = onnx_text.write(path := tmp_path / "m.onnx", text)
    errors = run_model(cpu, load_model(path), samples=[inputs]).accuracy.errors
    assert errors.keys() == {"y, from boxes", "y, from scores"} and max(errors.values()) < 1e-6


def test_a_tflite_output_has_parts_too(cpu, tmp_path):
    net = lite.Net()
    x = net.normal(1, 5)
    parts = net.op("TANH", x, name="a"), net.op("ABS", x, name="b")
    path = net.save(tmp_path / "m.tflite", net.op("CONCATENATION", *parts, axis=1, name="y"))
    errors = run_model(cpu, load_model(path), samples=[net.inputs]).accuracy.errors
    assert errors.keys() == {"y, from a", "y, from b"}


def test_float16s_error_is_what_its_outputs_show(cpu, tmp_path):
    model = load_model(path := small_classifier(tmp_path / "m.onnx"), dtype="float16")
    samples = list(np.random.default_rng(0).random((3, 1, 3, 16, 16), np.float32))
    ours = np.array(
        [run_model(cpu, model, {"image": x}, check=False).outputs["scores"] for x in samples]
    )
    right = np.array([runtime_answer(path, {"image": x})["scores"] for x in samples])
    measured = compare_model(cpu, model, samples=samples).to_json()["accuracy"]
    assert measured["error"] == pytest.approx(
        np.linalg.norm(ours - right) / np.linalg.norm(right), 0.01
    )
    assert (measured["samples"], measured["same_class"]) == (3, 1)


def test_run_takes_a_folder_of_photos(tmp_path):
    small_classifier(tmp_path / "m.onnx"), save_photos(tmp_path / "photos", 3)
    words = "--device=cpu", "--dtype=float16", "--samples=photos", "--image=image=nv12:32x24"
    result = json.loads(called("run", "m.onnx", *words, "--json", cwd=tmp_path).stdout)
    assert 0 < result["accuracy"]["error"] < 0.01 and not result["random_inputs"]
