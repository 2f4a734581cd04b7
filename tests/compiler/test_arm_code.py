"""What LLVM makes of the inner loops for cores that we cannot time."""

import re

import pytest

import remote_tune
from remote_tune.compiler.cpu import objects

MULTIPLY_ADD = r"fmla\s+v\d+\.4s|v(?:fma|mla)\.f32\s+q"
STACK = r"(?:ldr|str|ldp|stp|ldur|stur)\s+[qds]\d.*\[(?:sp|x29)|v(?:ldr|str|ldm|stm|ld1|st1).*(?:Spill|Reload|sp)"


@pytest.fixture
def inner_loop(monkeypatch):
    """Of a workload's default: the block with the most of some instruction."""
    listings = []

    def listening(text, device):
        listings.append(objects.generated(text, device, "s").decode())
        return objects.generated(text, device, "o")

    def find(text, profile, pattern):
        remote_tune.explain(text, profile, device="cpu").default.build()
        blocks = re.split(r"(?m)^\.LBB\w+:", listings[-1])
        loop = max(blocks, key=lambda block: len(re.findall(pattern, block)))
        return re.split(r"(?m)^\s+(?:b\.?(?:ne|lo|hs|eq|lt)|cbnz)\s", loop)[0]

    monkeypatch.setattr(objects, "object_file", listening)
    return find


@pytest.mark.parametrize("profile", ["rk3399", "rk3588", "odroid-xu4"])
@pytest.mark.parametrize(
    "text",
    ["matmul a=512x512 b=512x512", "conv2d input=1x64x56x56 weight=128x64x3x3 stride=2 pad=1"],
)
def test_the_defaults_inner_loop_is_vector_multiply_adds_with_no_spills(inner_loop, profile, text):
    loop = inner_loop(text, profile, MULTIPLY_ADD)
    instructions = re.findall(r"(?m)^\s+[a-z]\S*\s.*", loop)
    share = 0.25 if profile == "odroid-xu4" else 0.4  # armv7 has half the registers
    assert len(re.findall(MULTIPLY_ADD, loop)) >= share * len(instructions) > 0, loop
    assert not re.search(STACK, loop), loop


def test_dot_products_take_their_lanes_straight_from_a_register(inner_loop):
    loop = inner_loop("matmul a=64x256 b=256x64 constant=b dtype=int8", "rk3588", "sdot")
    assert len(re.findall(r"sdot.*\.4b\[\d\]", loop)) == loop.count("sdot") >= 64
    assert not re.search(f"dup|{STACK}", loop), loop


def test_large_weights_are_fetched_ahead(inner_loop):
    assert "prfm" in inner_loop("matmul a=49x512 b=512x512 constant=b", "rk3588", MULTIPLY_ADD)


@pytest.mark.parametrize(("tail", "lane"), [("", "s"), ("dtype=float16 sum=float16", "h")])
def test_floats_are_multiplied_by_lane(inner_loop, tail, lane):
    loop = inner_loop(f"matmul a=196x96 b=96x576 constant=b {tail}", "rk3588", "fmla")
    assert len(re.findall(rf"fmla.*\.{lane}\[\d\]", loop)) == loop.count("fmla") >= 64
    assert not re.search(f"ld1r|{STACK}", loop), loop
