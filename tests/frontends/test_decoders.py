"""Decoders: a cache of keys that grows in place, and entry points for a prompt and for a token."""

import itertools
import runpy

import numpy as np
import onnx
import onnxruntime
import pytest

from remote_tune import UsageError, export_library, load_model, run_model
from remote_tune.api.explanation import profile_target
from remote_tune.export.manifest import write_program
from remote_tune.graph.layers import TunedLayer
from remote_tune.lowering.branches import guards
from remote_tune.program.program import Role
from remote_tune.tuning.model.choices import compile_best
from tests.support import mesa
from tests.support.decoders import (
    CACHE,
    FORMS,
    HEADS,
    LAYERS,
    OPTIONS,
    VOCABULARY,
    WIDTH,
    conversation,
    decoder,
    feed,
    runtime_logits,
)
from tests.support.deployment import python_module
from tests.support.farm import ROOT, called
from tests.support.onnx_graphs import answer
from tests.support.onnx_text import write
from tests.support.resized import runs_of
from tests.support.variants import oclgrind

FEEDS = conversation(7, 1, 1, 9, 2, 1, 9, 9, 1)  # which fill the cache


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())


@pytest.mark.parametrize(
    ("device", "form", "options"),
    [
        *((device, form, "") for device in ("cpu", "rk3399") for form in FORMS),
        ("cpu", "grouped", ", local_window_size=5, rotary_interleaved=1"),
        ("rk3399", "grouped", ", local_window_size=5, softcap=2.0, scale=0.4"),
    ],
)
def test_prompts_and_tokens_give_the_runtimes_logits(request, tmp_path, device, form, options):
    model = load_model(path := decoder(tmp_path / "m.onnx", form, options=options), **OPTIONS)
    runs = runs_of(request.getfixturevalue(device), model, FEEDS)
    for ours, theirs in zip(runs, runtime_logits(path, FEEDS), strict=True):
        assert_close(ours["logits"], theirs)


@pytest.mark.parametrize("form", FORMS)
def test_the_cache_is_neither_copied_nor_expanded_and_weights_are_stored_once(cpu, tmp_path, form):
    model = load_model(path := decoder(tmp_path / "m.onnx", form), **OPTIONS)
    whole, token = (compile_best(x, cpu.target) for x in (model, model.entries[1]))
    assert [x.highs[0] for x in model.entries] == [9, 1]
    assert sum(x.nbytes for x in whole.constants.values()) < 1.15 * path.stat().st_size
    scratch = [x for x in token.program.buffers if x.role is Role.SCRATCH]
    assert max(x.nbytes for x in scratch) < 4 * CACHE * WIDTH * HEADS // 3


def test_only_the_last_tokens_logits_are_computed(cpu, tmp_path):
    model = load_model(path := decoder(tmp_path / "m.onnx"), last_token=" Logits", **OPTIONS)
    assert [x.a[1] for x in model.workloads if getattr(x, "b", ())[1:] == (VOCABULARY,)] == [1, 1]
    for ours, theirs in zip(runs_of(cpu, model, FEEDS), runtime_logits(path, FEEDS), strict=True):
        assert_close(ours["logits"], theirs[:, -1:])
    with pytest.raises(UsageError, match="no output 'scores'"):
        load_model(path, last_token="scores", **OPTIONS)


def test_float_weights_are_stored_once_with_only_the_last_token(cpu, tmp_path):
    text = "\n".join(
        f"up{n} = MatMul(h{n}, wu{n}_96x288)\nr{n} = Relu(up{n})\nh{n + 1} = MatMul(r{n}, wd{n}_288x96)"
        for n in range(3)
    )
    text = f"h0 = Relu(x_64x96)\n{text}\nlogits = MatMul(h3, w_96x200)"
    write(path := tmp_path / "m.onnx", text, declared={"x_64x96": ["tokens", 96]})
    model = load_model(path, dims={"tokens": (1, 64)}, last_token="logits")
    constants = compile_best(model, cpu.target).constants.values()
    assert len(model.entries) > 1
    assert sum(x.size > 96 * 96 for x in constants) == 7


def test_the_check_passes_rounded_activations_from_the_command_line(tmp_path):
    words = "--dim tokens=1..9 --dim past=0..40 --dim total=1..40 --last-token logits --device cpu"
    path = decoder(tmp_path / "m.onnx", level=4)
    said = called("run", path, *words.split(), "--state", "present_*=past_*").stdout
    assert "ONNX Runtime agrees on each of" in said
    assert "compute in float" not in said


@pytest.mark.parametrize("form", ["grouped", "plain"])
def test_bad_input_fails_one_run_and_leaves_the_state(cpu, tmp_path, form):
    model = load_model(path := decoder(tmp_path / "m.onnx", form), **OPTIONS)
    export_library(model, tmp_path, cpu, check=False)
    feeds = conversation(9, 9, 9, 9, 3, 1)
    with python_module(tmp_path).Model() as ours:
        for inputs, theirs in zip(feeds, runtime_logits(path, feeds), strict=True):
            past = inputs["mask"].size - inputs["ids"].size
            with pytest.raises(RuntimeError, match=r"GatherBlockQuantized.* index"):
                ours.run(feed([VOCABULARY], past))
            if past + 9 > CACHE:
                with pytest.raises(RuntimeError, match=f"0..{CACHE}: reset the model"):
                    ours.run(feed([1] * 9, past))
            assert_close(ours.run(inputs)["logits"], theirs)
        with pytest.raises(RuntimeError, match="reset the model"):
            ours.run(feed([1], CACHE))
        ours.reset()
        assert_close(ours.run(feeds[0])["logits"], next(runtime_logits(path, feeds)))


def test_a_dimension_that_is_named_as_a_sum_needs_no_option(tmp_path):
    names = {"x_2": ["past"], "x_3": ["new"], "x_5": ["past + new"]}
    write(
        path := tmp_path / "m.onnx",
        "both = Concat <axis=0> (x_2, x_3)\ny = Add(both, x_5)",
        declared=names,
    )
    with pytest.raises(UsageError, match=r"'past': 1, 'new': 1}"):
        load_model(path)
    assert load_model(path, dims={"past": 2, "new": 3}).inputs["x_5"].shape == (5,)
    assert load_model(path, dims={"past": (0, 7), "new": 3}).dimensions[-1].range == "3..10"


def test_the_example_generates_the_runtimes_tokens(cpu, tmp_path):
    graph, names = (
        onnx.load(path := decoder(tmp_path / "m.onnx")),
        {"ids": "input_ids", "mask": "attention_mask"},
    )
    for x in graph.graph.input:
        x.name = names.get(x.name, x.name)
    for node in graph.graph.node:
        node.input[:] = [names.get(x, x) for x in node.input]
    onnx.save(graph, renamed := tmp_path / "renamed.onnx")
    export_library(load_model(renamed, last_token="logits", **OPTIONS), tmp_path, cpu, check=False)
    generate, tokens = runpy.run_path(ROOT / "examples/generate.py")["generate"], list(range(20))
    with python_module(tmp_path).Model() as ours:
        for token in itertools.islice(generate(ours, tokens), 6):
            assert token == next(runtime_logits(path, [feed(tokens, 0)]))[0, -1].argmax()
            tokens.append(token)
    assert len(tokens) == 26


def test_a_mask_with_padding_is_refused(cpu, tmp_path):
    model, inputs = load_model(decoder(tmp_path / "m.onnx"), **OPTIONS), feed([1, 2, 3], 0)
    inputs["mask"][0, 0] = 0
    with pytest.raises(UsageError, match="a mask with padding"):
        run_model(cpu, model, inputs)


@pytest.mark.parametrize("form", ["grouped", "plain"])
def test_a_drop_in_serves_a_programs_own_loop(cpu, tmp_path, capfd, form):
    path, options = decoder(tmp_path / "d.onnx", form), onnxruntime.SessionOptions()
    model = load_model(path, dims=OPTIONS["dims"], for_runtime="onnxruntime")
    assert not export_library(model, tmp_path, cpu).stayed
    options.register_custom_ops_library(str(tmp_path / "libmodel.so"))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    for pair in zip(*(runtime_logits(x, FEEDS) for x in (session, path)), strict=True):
        assert_close(*pair)
    assert "leaves the work" not in capfd.readouterr().err


@pytest.mark.parametrize("device", ["cpu", "rk3399"])
def test_only_the_branch_that_is_taken_is_computed(request, tmp_path, device):
    """A merged decoder has one branch for its first run, and one for the others."""
    first, later = (f"g () => ({x}) {{ {x} = MatMul(shared, w{x}_24x40) }}" for x in "ab")
    text = f"shared = MatMul(x_3x8, w_8x24)\ny = If <else_branch={first}, then_branch={later}> (on)"
    inputs = write(path := tmp_path / "m.onnx", text, inputs={"on": np.array([True])})
    model, session = load_model(path), request.getfixturevalue(device)
    flags = guards(model.layers, model.ends.results, model.imported.graph.flags)
    own = [flags.get(x) for x in model.layers if isinstance(x, TunedLayer)]
    assert own[0] is None
    assert {*own[1:]} == {*model.imported.graph.flags}
    feeds = [inputs | {"on": np.array([x])} for x in (False, True)]
    for ours, given in zip(runs_of(session, model, feeds), feeds, strict=True):
        assert_close(ours["y"], answer(path, given)["y"])


def test_a_token_takes_few_launches_on_a_mali(tmp_path):
    model = load_model(decoder(tmp_path / "m.onnx", level=4), **OPTIONS)
    launches = compile_best(model.entries[1], profile_target("rk3588")).program.launches
    assert len(launches) <= 5 * LAYERS + 8


@pytest.mark.emulated
def test_oclgrind_finds_no_race_in_a_decoder(tmp_path):
    model = load_model(decoder(tmp_path / "m.onnx", level=4), **OPTIONS)
    folders = [tmp_path / str(n) for n, _ in enumerate(model.entries)]
    for entry, folder in zip(model.entries, folders, strict=True):
        write_program(compile_best(entry, profile_target("rk3399")).program, folder)
    assert oclgrind(folders) == ""


@pytest.mark.emulated
@pytest.mark.parametrize("gpu", ["G52", "G610"])
def test_mesa_compiles_a_decoder(gpu, tmp_path):
    model = load_model(decoder(tmp_path / "m.onnx", level=4), **OPTIONS)
    programs = [compile_best(x, mesa.target_for(gpu)).program for x in model.entries]
    assert "dot_4x8packed" in programs[1].source
    assert [x["problems"] for x in mesa.compile_all(gpu, programs, tmp_path)] == [[], []]
