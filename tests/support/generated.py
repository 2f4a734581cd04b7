"""Running a generated model beside its own runtime.

A generator is a module with `generate(seed, path, only=())`, which writes a model and returns
inputs for it, and `answer(path, inputs)`, which gives its runtime's outputs by name.
"""

import numpy as np

import remote_tune
from tests.support import onnx_graphs

GENERATORS = {"onnx": onnx_graphs}  # by the file's suffix
TOLERANCE = 3e-4  # of an output's largest value


def difference(outputs, expected, tolerance=TOLERANCE):
    """What is wrong with the first output that differs; None if none does."""
    for name, right in expected.items():
        got = outputs[name]
        if (got.shape, got.dtype) != (right.shape, right.dtype):
            return f"{name} is {got.dtype} {got.shape}, and should be {right.dtype} {right.shape}"
        top = np.abs(right.astype(float)).max()
        gap = np.abs(got.astype(float) - right).max()
        if not gap <= (tolerance * top if right.dtype.kind == "f" else 0):
            return f"{name} is off by {gap:.3g}, where its largest value is {top:.3g}"
    return None


def disagreement(session, format_, seed, folder, only=()):
    """None if the model of that seed, which stays in the folder, gives its runtime's values."""
    generator, path = GENERATORS[format_], folder / f"{seed}.{format_}"
    inputs = generator.generate(seed, path, only)
    try:
        result = remote_tune.run_model(session, remote_tune.load_model(path), inputs, check=False)
    except Exception as error:
        return repr(error)
    return difference(result.outputs, generator.answer(path, inputs))
