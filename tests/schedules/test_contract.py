"""What every template must do, on random shapes and at random points of its space."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remote_tune.api.explanation import profile_target
from remote_tune.devices.profiles import profile_names
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.limits import Target
from remote_tune.schedules.registry import BUILT_IN
from tests.support.strategies import (
    SCALE,
    convolutions,
    draw_candidate,
    matmuls,
    run_candidate,
    suits,
)

ALL_DTYPES = ("float32", "float16", "float64")


@pytest.mark.parametrize(
    ("device", "examples", "name"),
    [
        (device, examples, template.name)
        for device, examples in (("cpu", 12), ("opencl", 3), ("rk3399", 5))
        for template in BUILT_IN
        if suits(template.name, device.replace("rk3399", "gpu"))
    ],
)
def test_agrees_with_numpy(request, device, examples, name):
    session = request.getfixturevalue(device)

    @settings(max_examples=examples * SCALE)
    @given(st.data())
    def check(data):
        run_candidate(session, draw_candidate(data, name, session.target))

    check()


@settings(max_examples=40 * SCALE)
@given(
    st.one_of(convolutions(ALL_DTYPES), matmuls(ALL_DTYPES)),
    st.sampled_from([name for name in profile_names() if profile_target(name).device.opencl]),
    st.sampled_from([None, 1, 3, 4, 16]),
    st.booleans(),
)
def test_a_mali_space_is_never_empty_and_never_past_its_bounds(workload, profile, split, present):
    device = profile_target(profile).device
    for _, space in Candidates(workload, Target(device, 1, split, present)).spaces:
        tiles = [space.columns[knob] for knob in space.knobs if knob.startswith("tile_")]
        assert len(space)
        assert max(tile.max() for tile in tiles) <= (split or 16)
        assert math.prod(tiles).max() <= (64 if workload.dtype == "float16" else 32)
        group = space.columns["group_x"] * space.columns["group_y"]
        assert group.max() <= (device.opencl.max_group if present else 64)
        removed = sum(bound.removed for bound in space.bounds)
        assert removed + space.size == pytest.approx(space.unbounded_size, abs=1)


@settings(max_examples=30 * SCALE)
@given(
    st.one_of(convolutions(ALL_DTYPES), matmuls(ALL_DTYPES)),
    st.sampled_from(["rk3399", "odroid-xu4"]),
    st.sampled_from([None, 1, 3, 4, 16]),
)
def test_a_cpu_space_is_never_empty_and_keeps_to_max_split(workload, profile, split):
    for _, space in Candidates(workload, profile_target(profile, "cpu", None, split)).spaces:
        assert len(space)
        tiles = [space.columns[knob] for knob in space.knobs if knob.startswith("tile_")]
        assert max(tile.max() for tile in tiles) <= (split or 64)
