"""Values of the kernels for a Mali, in each type and storage."""

import dataclasses

import numpy as np
import pytest

from remote_tune.api.explanation import profile_target
from remote_tune.schedules.candidates import Candidate, Candidates
from remote_tune.workloads.parsing import parse_operator
from tests.support.strategies import plain_answer, run_candidate
from tests.support.variants import rusticl_session, variants, with_info

CONVOLUTION = "conv2d input=1x5x7x9 weight=7x5x3x2 stride=2x1 pad=1x0x2x1 bias=yes"
PRODUCT = "matmul a=2x5x704 b=2x704x8 bias=yes activation=relu"
INT8 = "dtype=int8 scale=0.0007 zero=-9"
ARM_DOTS = """
#define arm_dot(a, b) ((int)(a).x * (b).x + (a).y * (b).y + (a).z * (b).z + (a).w * (b).w)
#define arm_dot_acc(a, b, sum) (arm_dot(convert_char4(a), convert_char4(b)) + (sum))
"""


@pytest.fixture(scope="module")
def rusticl(session_home):
    with rusticl_session() as session:
        yield session


def default(text, target):
    table = Candidates(parse_operator(text), target)
    return table[table.default]


def test_images_and_split_sums_give_the_same_values(rk3399):
    options = set()
    for text in (CONVOLUTION, PRODUCT):
        for candidate in variants(parse_operator(text), rk3399.target):
            if "images" in candidate.config or "split" in candidate.config:
                options.add((candidate.config.get("images"), "split" in candidate.config))
                run_candidate(rk3399, candidate)
    assert {(1, False), (2, False), (None, True), (1, True)} <= options


@pytest.mark.parametrize("size", [(), (16, 4), (64, 64), (512, 8)])
def test_no_image_passes_the_devices_limits(size):
    target = with_info(profile_target("rk3588"), max_image_size=size)
    sides = [
        buffer.shape[1::-1]
        for text in (CONVOLUTION, PRODUCT)
        for candidate in variants(parse_operator(text), target)
        for buffer in candidate.build().buffers
        if buffer.storage == "image"
    ]
    assert all(width <= size[0] and height <= size[1] for width, height in sides)
    assert sides or size in ((), (16, 4))


@pytest.mark.parametrize(
    ("extension", "call"),
    [
        ("cl_arm_integer_dot_product_int8", "arm_dot("),
        ("cl_arm_integer_dot_product_accumulate_int8", "arm_dot_acc("),
    ],
)
def test_arms_dot_products_as_their_specification_defines_them(rk3399, extension, call):
    candidate = default(f"{PRODUCT} {INT8}", with_info(rk3399.target, extensions=(extension,)))
    program, inputs = candidate.build(), candidate.workload.sample_inputs()
    assert call in program.source
    assert f"EXTENSION {extension} : enable" in program.source
    kernels = [dataclasses.replace(k, source=ARM_DOTS + k.source) for k in program.kernels]
    done = rk3399.execute(dataclasses.replace(program, kernels=(*kernels,)), inputs, samples=1)
    np.testing.assert_array_equal(done.outputs["output"], plain_answer(candidate.workload, inputs))


def test_a_configuration_of_the_first_release_is_still_in_the_space(rk3399):
    table = Candidates(parse_operator(CONVOLUTION), rk3399.target)
    tile = {"tile_lines": 1, "tile_rows": 3, "tile_columns": 4, "unroll": 2, "pack": 1}
    run_candidate(rk3399, table[table.find("direct", 1, tile | {"group_x": 4, "group_y": 2})])


@pytest.mark.emulated
@pytest.mark.parametrize(
    "text",
    [
        f"{CONVOLUTION} {INT8}",
        f"{CONVOLUTION} dtype=float16",
        f"{CONVOLUTION} dtype=float16 sum=float32",
        "conv2d input=1x3x8x8 weight=3x1x3x3 pad=1 groups=3 dtype=float16",
    ],
)
def test_halves_and_dot_products_really_run(rusticl, text):
    candidate = default(text, rusticl.target)
    assert ("dot_4x8packed" if "int8" in text else "cl_khr_fp16") in candidate.build().source
    run_candidate(rusticl, candidate)


@pytest.mark.emulated
@pytest.mark.parametrize("least", [-1, 0], ids=["signed", "positive"])
@pytest.mark.parametrize(
    ("text", "name", "changes"),
    [
        ("matmul a=16x4608 b=4608x16", "matmul", {}),
        ("matmul a=16x4608 b=4608x16", "matmul", {"split": 1, "images": 2}),
        ("matmul a=1x25088 b=16x25088 transpose=b", "dot", {}),
        ("conv2d input=1x4x4x256 weight=3x3x256x16 pad=1 layout=nhwc", "winograd2", {}),
    ],
)
def test_a_long_sum_of_halves_is_within_a_hundredth(rusticl, text, name, changes, least):
    workload, rng = parse_operator(f"{text} dtype=float16"), np.random.default_rng(0)
    inputs = {x.name: rng.uniform(least, 1, x.shape).astype(x.dtype) for x in workload.operands}
    spaces = Candidates(workload, rusticl.target).spaces
    template, space = next(x for x in spaces if x[0].name == name)
    config = space.config(int(space.columns["prior"].argmax())) | changes
    program = Candidate(workload, rusticl.target, template, config).build()
    done, answer = rusticl.execute(program, inputs, samples=1), plain_answer(workload, inputs)
    assert done.outcome == "ok", done.message
    assert np.abs(done.outputs["output"] - answer).max() < 0.01 * np.abs(answer).max()
