import pytest

from remote_tune.api.explanation import profile_target
from remote_tune.devices.registers import kernel_limit, live_words
from remote_tune.schedules.candidates import Candidates
from remote_tune.workloads.parsing import parse_operator


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("y[0] = 1;", 0),
        ("float4 sums[8]; half8 h = 0; y[0] = sums[1].x + h.s0;", 36),
        ("float4 a = 1; y[0] = a.x; float4 b = 2; y[1] = b.x;", 4),
        ("float4 a = 1; while (y[2]) { y[0] = a.x; float4 b = 2; y[1] = b.x; }", 8),
        ("__global float *p = y; __local float big[99]; /* double16 d; */ *p = big[0];", 2),
    ],
)
def test_only_what_is_held_at_one_time_counts(body, words):
    assert live_words(f"__kernel void k(__global float *y, float4 given) {{ {body} }}") == words


@pytest.mark.parametrize(("profile", "limits"), [("rk3399", {256, 64}), ("rk3588", {1024, 512})])
def test_a_default_tile_has_a_lower_limit_than_a_copy(profile, limits):
    target = profile_target(profile)
    table = Candidates(parse_operator("conv2d input=1x64x56x56 weight=64x64x1x1"), target)
    kernels = table[table.default].build().kernels
    assert {kernel_limit(target.device, kernel.source) for kernel in kernels} == limits
