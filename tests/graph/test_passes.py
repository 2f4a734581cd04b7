"""Each pass, against the graph without it, on generated graphs that it changes."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from remote_tune import load_model
from remote_tune.expressions import rewriting
from remote_tune.graph.passes import PASSES, mark_exact
from tests.support.generated import GENERATORS, TOLERANCE, outputs_of
from tests.support.strategies import SCALE

GRAPHS = 2 * SCALE  # for each pass
REWRITES = [x for x in dict.fromkeys(PASSES) if x is not mark_exact]  # the rest rely on that one
MOST_DRAWN = 150 * GRAPHS
# A format, and the kinds of operator to draw. Most passes need two kinds side by side.
THEMES = (
    ("onnx", ("convolution", "norm", "activation", "arithmetic")),
    ("tflite", ("convolution", "dense", "activation")),
    ("onnx", ("attention", "self_attention", "product", "transpose")),
    ("onnx", ("padded_convolution",)),
    ("onnx", ("grouped_attention",)),
    ("onnx", ("twice", "softmax", "reshape", "part", "join")),
    ("tflite", ()),
    ("onnx", ()),
)


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")

    @functools.cache
    def draw(seed):
        format_, only = THEMES[seed % len(THEMES)]
        inputs = GENERATORS[format_].generate(seed, path := folder / f"{seed}.{format_}", only)
        return load_model(path), inputs

    return draw


def structure(model):
    """What its layers compute, whatever their tensors are called."""

    def parts(layer):
        formula = getattr(layer, "formula", None)
        steps = [(x.op, x.dtype) for x in rewriting.walk(formula.body)] if formula else []
        return str(getattr(layer, "workload", "")), [x.shape for x in layer.outputs], steps

    return list(map(parts, model.layers))


@pytest.mark.parametrize("rewrite", REWRITES, ids=lambda x: x.__name__)
def test_a_pass_changes_the_layers_and_keeps_the_values(cpu, drawn, rewrite):
    def changed():
        for model, inputs in map(drawn, range(MOST_DRAWN)):
            without = dataclasses.replace(model, passes=tuple(x for x in PASSES if x != rewrite))
            if structure(without) != structure(model):
                yield model, without, inputs

    cases = list(itertools.islice(changed(), GRAPHS))
    assert len(cases) == GRAPHS, "it did nothing: add a theme or a draw that has its pattern"
    for model, without, inputs in cases:
        ours, plain = (outputs_of(cpu, form, inputs) for form in (model, without))
        for name, right in plain.items():
            gaps, where = np.abs(ours[name] - right.astype(float)), f"{name} of {model}"
            if right.dtype.kind == "f":
                assert gaps.max() <= TOLERANCE * np.abs(right).max(), where
            else:  # one product in place of two may round a near tie the other way
                assert gaps.max() <= 1, where
                assert np.count_nonzero(gaps) <= 1 + gaps.size // 100, where
