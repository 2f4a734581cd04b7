"""Running a generated model beside its own runtime.

A generator is a module with `generate(seed, path, only=())`, which writes a model and returns
inputs for it, and `answer(path, inputs)`, which gives its runtime's outputs by name.
Whole numbers may differ by one step for each "~" in their output's name.
"""

import numpy as np

import remote_tune
from remote_tune.models.running import assemble_best
from tests.support import lite_graphs, onnx_graphs

GENERATORS = {"onnx": onnx_graphs, "tflite": lite_graphs}  # by the file's suffix
TOLERANCE = 3e-4  # of an output's largest value


def difference(outputs, expected, tolerance=TOLERANCE):
    """What is wrong with the first output that differs; None if none does."""
    for name, right in expected.items():
        got = outputs[name]
        if (got.shape, got.dtype) != (right.shape, right.dtype):
            return f"{name} is {got.dtype} {got.shape}, and should be {right.dtype} {right.shape}"
        top = np.abs(right.astype(float)).max()
        gap = np.abs(got.astype(float) - right).max()
        if not gap <= (tolerance * top if right.dtype.kind == "f" else name.count("~")):
            return f"{name} is off by {gap:.3g}, where its largest value is {top:.3g}"
    return None


def outputs_of(session, model, inputs):
    """From one run, with no check and no timing of layers."""
    compiled = assemble_best(model, session.target)
    done = session.execute(compiled.program, {**inputs, **compiled.constants}, samples=1)
    assert done.latency_ms is not None, done.message
    return done.outputs


def disagreement(session, format_, seed, folder, only=()):
    """None if the model of that seed, which stays in the folder, gives its runtime's values."""
    generator, path = GENERATORS[format_], folder / f"{seed}.{format_}"
    inputs = generator.generate(seed, path, only)
    try:
        outputs = outputs_of(session, remote_tune.load_model(path), inputs)
    except Exception as error:
        return repr(error)
    return difference(outputs, generator.answer(path, inputs))
