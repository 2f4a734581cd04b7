"""The accuracy that docs/models.md states for a CPU's vector functions."""

import math
import re
from pathlib import Path

import numpy as np
import pytest

from remote_tune import load_model, run_model
from tests.support.networks import Network

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
COUNT = 1 << 18
SIZES = np.geomspace(1e-30, 100, COUNT // 4)
SIGNED = np.hstack([SIZES, -SIZES, np.linspace(-10, 10, COUNT // 2)])
FUNCTIONS = {
    "exp": (np.exp, np.linspace(-86, 88.7, COUNT)),
    "log": (
        np.log,
        np.hstack([np.geomspace(1e-37, 3e38, COUNT // 2), np.linspace(0.5, 2, COUNT // 2)]),
    ),
    "erf": (np.vectorize(math.erf), SIGNED),
    "tanh": (np.tanh, SIGNED),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_stated_accuracy(cpu, tmp_path, name):
    exact, points = FUNCTIONS[name]
    x = np.hstack([points, [0, np.inf, -np.inf, np.nan]]).astype("f4")
    net = Network(x=x.shape)
    model = load_model(net.save(tmp_path / "m.onnx", y=net.op(name.title(), "x")))
    ours = run_model(cpu, model, {"x": x}, check=False).outputs["y"]
    stated = float(re.search(rf"^\| `{name}` \| (\S+) \|", MANUAL.read_text(), re.MULTILINE)[1])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(ours, exact(x.astype("f8")), rtol=stated)
