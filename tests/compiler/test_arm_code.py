"""What LLVM makes of the inner loops for cores that we cannot time."""

import re

import pytest

import remote_tune
from remote_tune.compiler.cpu import objects

MULTIPLY_ADD = r"fmla\s+v\d+\.4s|v(?:fma|mla)\.f32\s+q"
STACK = r"(?:ldr|str|ldp|stp|ldur|stur)\s+[qds]\d.*\[(?:sp|x29)|v(?:ldr|str|ldm|stm|ld1|st1).*(?:Spill|Reload|sp)"


@pytest.mark.parametrize("profile", ["rk3399", "rk3588", "odroid-xu4"])
@pytest.mark.parametrize(
    "text",
    ["matmul a=512x512 b=512x512", "conv2d input=1x64x56x56 weight=128x64x3x3 stride=2 pad=1"],
)
def test_the_defaults_inner_loop_is_vector_multiply_adds_with_no_spills(monkeypatch, profile, text):
    listings = []

    def listening(text, device):
        listings.append(objects.generated(text, device, "s").decode())
        return objects.generated(text, device, "o")

    monkeypatch.setattr(objects, "object_file", listening)
    remote_tune.explain(text, profile, device="cpu").default.build()
    loop = max(
        re.split(r"(?m)^\.LBB\w+:", listings[-1]), key=lambda b: len(re.findall(MULTIPLY_ADD, b))
    )
    loop = re.split(r"(?m)^\s+(?:b\.?(?:ne|lo|hs|eq|lt)|cbnz)\s", loop)[0]
    instructions = re.findall(r"(?m)^\s+[a-z]\S*\s.*", loop)
    share = 0.25 if profile == "odroid-xu4" else 0.4  # armv7 has half the registers
    assert len(re.findall(MULTIPLY_ADD, loop)) >= share * len(instructions) > 0, loop
    assert not re.search(STACK, loop), loop
