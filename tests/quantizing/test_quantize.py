"""`quantize`, held to the files that it writes, as their own runtimes run them."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

from remote_tune import Error, UsageError, load_model, quantize_model, run_model
from remote_tune.api.models.inputs import Samples
from remote_tune.expressions import rewriting
from remote_tune.quantizing.costs import Costs
from tests.support import lite
from tests.support.farm import called
from tests.support.networks import Network, runtime_answer, small_classifier
from tests.support.pictures import save_photos

PI = "raspberry-pi-5"


def body(net, count=3):
    x = net.op("Relu", net.norm(net.conv("image", 3, 64, 3, 2), 64))
    for _ in range(count):
        x = net.op("Relu", net.conv(x, 64, 64, 1, bias=True))
    return x


def detector(path, **options):
    """One output has boxes of up to hundreds, and scores of which few are far from 0."""
    net = Network(image=[1, 3, 32, 32])
    x = net.op("Relu", net.conv(body(net), 64, 64, 3, groups=64))
    boxes = net.op("Mul", net.conv(net.max_pool(x), 64, 4, 1), net.constant(300))
    logits = net.op("Sub", net.conv(net.max_pool(x), 64, 8, 1), net.constant(3))
    return net.save(path, options, found=net.op("Concat", boxes, net.op("Sigmoid", logits), axis=1))


def fragile(path):
    """One layer's input has an outlier that leaves int8 no steps for the other channels."""
    net, spike = Network(image=[1, 3, 32, 32]), np.ones((64, 1, 1))
    spike[0] = 1e4
    weight = net.rng.uniform(-0.3, 0.3, (64, 64, 1, 1)) / spike[None]
    x = net.op(
        "Conv",
        net.op("Mul", net.op("Add", body(net), net.constant(1)), net.constant(spike)),
        net.constant(weight),
    )
    net.nodes[-1].name = "fragile"
    return net.save(path, y=net.conv(net.op("Relu", x), 64, 64, 1))


def gap(path, float_path, feeds, pick=lambda x: x, answer=runtime_answer):
    ours, right = (
        np.array([pick(*answer(x, feed).values()) for feed in feeds]) for x in (path, float_path)
    )
    return np.linalg.norm(ours - right) / np.linalg.norm(right)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return save_photos(tmp_path_factory.mktemp("photos"), 24)


def unseen(path, folder):
    return list(Samples(load_model(path), save_photos(folder / "unseen", 8, seed=100), print))


def test_a_detector_with_external_weights_keeps_its_scores(cpu, tmp_path, photos):
    path = detector(tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    (tmp_path / "elsewhere").mkdir()
    result = quantize_model(
        path, photos, out := tmp_path / "elsewhere/small.onnx", PI, max_error=0.05
    )
    assert (
        len(result.accuracy.errors) == 2 and len(result.int8_layers) >= 3 and result.speedup > 1.1
    )
    feeds = unseen(path, tmp_path)
    assert (
        gap(out, path, feeds, lambda x: x[:, 4:]) < 0.05 > gap(out, path, feeds, lambda x: x[:, :4])
    )
    onnx.checker.check_model(out)
    ran = run_model(cpu, load_model(out), feeds[0])
    assert ran.checked_against == "onnxruntime"
    assert sum(x.dtype == "int8" for x in ran.model.workloads) == len(result.int8_layers)


def test_the_layer_that_int8_hurts_stays_in_float(tmp_path, photos):
    path = fragile(tmp_path / "m.onnx")
    words = "--samples", photos, "--max-error", "4 %", "--profile", PI, "-o", "small.onnx"
    done = called("quantize", "m.onnx", *words, "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert "fragile" in result["float_layers"] and len(result["int8_layers"]) >= 3
    assert result["latency_ms"] is None and result["float16"]["speedup"] > 1.3
    assert "finding the layers that int8 hurts" in done.stderr
    assert gap(tmp_path / "small.onnx", path, unseen(path, tmp_path)) < 0.04


def test_a_tflite_file_with_float16_weights_keeps_its_names_and_types(cpu, tmp_path, photos):
    net = lite.Net()
    x, depth = net.input(np.zeros((1, 16, 16, 3), "f4"), name="image"), 3
    for n, name in enumerate(("first", "second", "third", "y")):
        halves = net.constant(net.rng.normal(0, depth**-0.5, (64, 1, 1, depth)).astype("f2"))
        weight = net.op("DEQUANTIZE", halves, to=lite.Form(shape=(64, 1, 1, depth)))
        terms = {"strideH": 1, "strideW": 1, "fusedActivationFunction": lite.RELU, "name": name}
        form, depth = lite.Form(shape=(1, 16, 16, 64)), 64
        y = net.op("CONV_2D", x, weight, net.weight(64), to=form, **terms)
        x = net.op("ADD", x, y, to=form) if n == 1 else y
    for code in net.model.operatorCodes:
        code.builtinCode = 0  # as in files from before 2021
    path, out = net.save(tmp_path / "m.tflite", x), tmp_path / "small.TFLITE"
    assert len(quantize_model(path, photos, out, PI, max_error=0.05).int8_layers) >= 3
    feeds, model = unseen(path, tmp_path), load_model(out)
    assert [(x.name, x.dtype) for x in model.tensors] == [("image", "float32"), ("y", "float32")]
    assert (
        0 < gap(out, path, feeds, answer=lambda x, feed: lite.answer(x.read_bytes(), feed)) < 0.05
    )
    assert run_model(cpu, model, feeds[0]).checked_against == "litert"
    steps = [x.op for y in model.layers if y.formula for x in rewriting.walk(y.formula.body)]
    assert "requantize" in steps and "rint" not in steps  # which costs a third more on an A76


def test_a_metric_of_the_users_own_decides(tmp_path, photos):
    path, seen = fragile(tmp_path / "m.onnx"), set()

    def forgiving(results):
        return float(len([seen.add(x.sample.name) for x in results]))

    def strict(results):
        return 1 + all(np.array_equal(x.outputs["y"], x.float_outputs["y"]) for x in results)

    result = quantize_model(path, photos, tmp_path / "a.onnx", PI, metric=forgiving)
    assert "fragile" in result.int8_layers and result.error == 0 and len(seen) == 12
    with pytest.raises(Error, match=r"no int8 plan for m\.onnx is both within 2% and faster"):
        quantize_model(path, photos, tmp_path / "b.onnx", PI, metric=strict)
    assert not (tmp_path / "b.onnx").exists()


def test_a_board_times_each_group_and_each_model(cpu, tmp_path):
    net = Network(image=[1, 3, 64, 64])
    x = net.conv(net.conv("image", 3, 64, 1), 64, 256, 5)
    net.nodes[0].name, net.nodes[1].name = "small", "large"
    large = load_model(net.save(tmp_path / "m.onnx", y=x))
    costs = Costs(cpu.target, cpu, {})
    assert np.all(np.diff(costs.of_groups(large, [["small"], ["large"]])) > 0)
    assert np.all(
        np.diff(costs.totals([load_model(small_classifier(tmp_path / "s.onnx")), large])) > 0
    )


def test_memory_does_not_grow_with_the_samples(tmp_path):
    net, peaks = Network(image=[1, 3, 96, 96]), []
    path = net.save(tmp_path / "m.onnx", y=body(net))
    for count in (8, 8, 48):
        folder = save_photos(tmp_path / str(count), count)
        tracemalloc.start()
        quantize_model(path, folder, tmp_path / "small.onnx", PI, max_error=0.2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * 3 * 96 * 96 * 4


def test_other_files_are_named_and_skipped(tmp_path):
    folder, lines = save_photos(tmp_path / "photos", 2), []
    save_photos(folder / "more", 1)
    np.save(folder / "unbatched.npy", np.zeros((3, 16, 16), "f4"))
    np.savez(folder / "named.npz", image=np.zeros((1, 3, 16, 16), "f4"))
    for name in ("labels.txt", "._000.png"):
        (folder / name).write_text("x")
    samples = Samples(load_model(small_classifier(tmp_path / "m.onnx")), folder, lines.append)
    assert [x["image"].shape for x in samples] == [(1, 3, 16, 16)] * 5
    assert len(lines) == 1 and "'._000.png', 'labels.txt'" in lines[0]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.onnx --samples empty", "empty has no samples"),
        ("m.onnx --samples absent", "absent is not a folder"),
        ("m.onnx --samples few", "few has too few samples, 3: quantising needs 8"),
        ("m.onnx --samples damaged", "damaged/005.png is damaged"),
        ("m.onnx --samples misfit", "misfit/0.npy: image has the shape 1x3x4x4"),
        ("m.onnx --samples good -o m.onnx", "m.onnx is also an input"),
        ("m.onnx --samples good -o link.onnx", "link.onnx is also an input"),
        ("m.onnx --samples good -o small.tflite", "must end in .onnx"),
        ("m.onnx --samples good --max-error 2", "a share such as 2% or 0.02"),
        ("int8.tflite --samples good -o a.tflite", "int8.tflite is already quantised"),
        ("none.onnx --samples good", "none.onnx has no convolution or product"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, words, message):
    before = small_classifier(tmp_path / "m.onnx").read_bytes()
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    Network(image=[1, 3, 8, 8]).save(tmp_path / "none.onnx", y="image")
    lite.dense_layer(tmp_path / "int8.tflite", np.ones((2, 3), "i1"), np.ones(2, "i4"))
    for name, count in {"empty": 0, "few": 3, "damaged": 8, "good": 8, "misfit": 8}.items():
        save_photos(tmp_path / name, count)
    (tmp_path / "damaged/005.png").write_bytes((tmp_path / "good/005.png").read_bytes()[:200])
    np.save(tmp_path / "misfit/0.npy", np.zeros((1, 3, 4, 4), "f4"))
    done = called("quantize", "-o", "small.onnx", *words.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1
    assert (tmp_path / "m.onnx").read_bytes() == before and not (tmp_path / "small.onnx").exists()


def test_python_never_overwrites_the_model_either(tmp_path, photos):
    with pytest.raises(UsageError, match="is also an input"):
        quantize_model(path := small_classifier(tmp_path / "m.onnx"), photos, path, PI)
