import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from remote_tune.program import geometry

SIDES = st.lists(st.integers(1, 400), min_size=1, max_size=3)


@given(SIDES, st.integers(1, 512))
def test_a_shrunk_group_fits_and_divides_the_old_one(local, limit):
    new = geometry.shrink(local, limit, (256, 256, 64))
    assert math.prod(new) <= limit
    assert all(
        old % side == 0 and side <= most
        for old, side, most in zip(local, new, (256, 256, 64), strict=False)
    )
    assert geometry.shrink(new, limit, (256, 256, 64)) == new


@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 3)), min_size=1, max_size=3),
    st.integers(1, 60),
)
def test_slices_cover_a_launch_exactly_once(axes, most):
    local, size = tuple(side for _, side in axes), tuple(n * side for n, side in axes)
    visits = np.zeros(size, int)
    for offset, part in geometry.slices(size, local, most):
        assert geometry.group_count(part, local) <= most
        assert all(at + n <= whole for at, n, whole in zip(offset, part, size, strict=True))
        visits[tuple(slice(at, at + n) for at, n in zip(offset, part, strict=True))] += 1
    assert (visits == 1).all()
