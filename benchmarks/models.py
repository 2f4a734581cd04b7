"""Whole models beside ONNX Runtime and LiteRT, on this machine.

    python -m benchmarks.models speed [--seconds 600]
    python -m benchmarks.models agreement [FILE.tflite...]

ResNet-18 has the weights of timm/resnet18.a1_in1k, downloaded from huggingface.co. MobileNetV2
and SqueezeNet 1.1 have random ones.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import remote_tune
from benchmarks.kernels import SETTLE_S, in_turns, stopwatch
from benchmarks.scratch import empty_records
from remote_tune.models.running import assemble_best
from tests.support.networks import Network, runtime_answer

IMAGE = [1, 3, 224, 224]


def resnet18(path):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    net = Network(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), image=IMAGE
    )

    def unit(x, conv, norm, ins, outs, size, stride):
        return net.norm(net.conv(x, ins, outs, size, stride, key=conv), outs, norm)

    x, ins = net.max_pool(net.op("Relu", unit("image", "conv1", "bn1", 3, 64, 7, 2))), 64
    for stage, outs in enumerate((64, 128, 256, 512), 1):
        for key in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = outs // ins
            y = net.op("Relu", unit(x, f"{key}.conv1", f"{key}.bn1", ins, outs, 3, stride))
            y = unit(y, f"{key}.conv2", f"{key}.bn2", outs, outs, 3, 1)
            if stride > 1:
                x = unit(x, f"{key}.downsample.0", f"{key}.downsample.1", ins, outs, 1, stride)
            x, ins = net.op("Relu", net.op("Add", y, x)), outs
    return net.save(path, scores=net.classifier(x, 512, 1000, "fc"))


def mobilenet_v2(path):
    net = Network(image=IMAGE)

    def unit(x, ins, outs, size=1, stride=1, groups=1):
        return net.norm(net.conv(x, ins, outs, size, stride, groups), outs)

    x, ins = net.relu6(unit("image", 3, 32, 3, 2)), 32
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)]
    for growth, outs, count, first in [*stages, (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]:
        for stride in [first, *[1] * (count - 1)]:
            wide = ins * growth
            y = net.relu6(unit(x, ins, wide)) if growth > 1 else x
            y = unit(net.relu6(unit(y, wide, wide, 3, stride, wide)), wide, outs)
            x, ins = net.op("Add", x, y) if ins == outs else y, outs
    return net.save(path, scores=net.classifier(net.relu6(unit(x, ins, 1280)), 1280, 1000))


def squeezenet(path):
    net = Network(image=IMAGE)

    def unit(x, *shape):
        return net.op("Relu", net.conv(x, *shape, bias=True))

    x, ins = unit("image", 3, 64, 3, 2), 64
    for number, narrow in enumerate((16, 16, 32, 32, 48, 48, 64, 64)):
        x = unit(net.max_pool(x, 0) if number in (0, 2, 4) else x, ins, narrow, 1)
        x = net.op("Concat", *(unit(x, narrow, 4 * narrow, size) for size in (1, 3)), axis=1)
        ins = 8 * narrow
    return net.save(
        path, scores=net.op("Flatten", net.op("GlobalAveragePool", unit(x, ins, 1000, 1)))
    )


def model_timer(session, model, expected):
    program = assemble_best(model, session.target).program
    inputs, atol = (
        {**model.sample_inputs(), **model.constants},
        1e-3 * np.abs(expected["scores"]).max(),
    )

    def sample():
        time.sleep(SETTLE_S)
        done = session.execute(program, inputs, expected, atol=atol, samples=9)
        assert done.outcome == "ok", done.message
        return done.measurement.samples_ms

    return sample


def speed(args, folder):
    for create in (resnet18, mobilenet_v2):
        path = create(folder / f"{create.__name__}.onnx")
        with empty_records(), remote_tune.Session(device="cpu", threads=args.threads) as session:
            started = time.monotonic()
            model = remote_tune.load_model(path)
            inputs = model.sample_inputs()
            expected = runtime_answer(path, inputs)
            untuned = model_timer(session, model, expected)
            took_s = time.monotonic() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{path.stem}: imported and compiled in {took_s:.1f} s, {peak:.2f} GB")
            remote_tune.tune_model(session, model, time_s=args.seconds)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = session.threads
            peer = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            theirs = stopwatch(lambda peer=peer, inputs=inputs: peer.run(None, inputs))
            times = in_turns(untuned, model_timer(session, model, expected), theirs)
            print(
                "  untuned {:.2f} ms, tuned {:.2f} ms, ONNX Runtime {:.2f} ms".format(*times),
                flush=True,
            )


def lite_answer(path, inputs):
    from ai_edge_litert.interpreter import Interpreter

    lite = Interpreter(str(path))
    lite.allocate_tensors()
    for detail in lite.get_input_details():
        lite.set_tensor(detail["index"], inputs[detail["name"]])
    lite.invoke()
    return {d["name"]: lite.get_tensor(d["index"]) for d in lite.get_output_details()}


def agreement(args, folder):
    built = [
        create(folder / f"{create.__name__}.onnx")
        for create in (resnet18, mobilenet_v2, squeezenet)
    ]
    for path in [*args.files, *built]:
        model = remote_tune.load_model(path)
        inputs = model.sample_inputs()
        expected = (lite_answer if path.suffix == ".tflite" else runtime_answer)(path, inputs)
        for where in ({"device": "cpu"}, {"device": "opencl", "simulate": "rk3399"}):
            with empty_records(), remote_tune.Session(**where) as session:
                outputs = remote_tune.run_model(session, model, inputs).outputs
            for name, values in expected.items():
                top = np.abs(values.astype(float)).max()
                gap = np.abs(outputs[name].astype(float) - values).max()
                print(
                    f"{path.name} on {where['device']}: off by {gap:.2g}, of {top:.3g}",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, agreement)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts[arguments.part](arguments, Path(scratch))
