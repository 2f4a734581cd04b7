"""Outputs whose elements depend on the parameters, such as a reduction's partial sums."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from remote_tune import Argument, OpenCLKernel, UsageError
from remote_tune.workloads.custom.comparisons import Compared
from tests.support.farm import called

# Each of GROUPS work-items writes one partial sum. With SKIP, each loses an element.
SOURCE = """__kernel void total(__global const float *x, __global float *sums) {
    float sum = 0;
    for (int i = get_global_id(0) + SKIP * GROUPS; i < 256; i += GROUPS) sum += x[i];
    sums[get_global_id(0)] = sum;
}"""
FILE = """source = "k.cl"
kernel = "total"
global = ["GROUPS"]
local = [1]
parameters = {GROUPS = [2, 8], SKIP = [0, 1]}
arguments = [
    {name = "x", file = "x.npy"},
    {name = "sums", dtype = "float", shape = [8], output = true, compare = " Sum"},
]
"""
X = np.linspace(1, 2, 256, dtype=np.float32)


def kernel(compare, dtype="float32"):
    sums = Argument(dtype, 8, output=True, compare=compare)
    options = {"parameters": {"GROUPS": [2, 8], "SKIP": [0, 1]}, "reference": np.sum}
    return OpenCLKernel(SOURCE, "total", {"x": X, "sums": sums}, "GROUPS", local_size=1, **options)


def test_a_file_says_that_partial_sums_are_compared_by_their_total(home, tmp_path):
    np.save(tmp_path / "x.npy", X)
    (tmp_path / "k.cl").write_text(SOURCE)
    (tmp_path / "k.toml").write_text(FILE)
    result = json.loads(called("tune", tmp_path / "k.toml", "--json").stdout)
    assert (result["outcomes"], result["config"]["SKIP"]) == ({"ok": 2, "wrong_result": 2}, 0)
    assert all("the sum of sums is 3" in failure["message"] for failure in result["failures"])


def test_a_function_judges_tuning_and_running(home, opencl):
    right = kernel(lambda got, expected: np.isclose(np.nansum(got), expected))
    result = opencl.tune(right)
    assert [failure.candidate.config["SKIP"] for failure in result.failures] == [1, 1]
    assert result.outcomes["ok"] == 2
    assert np.nansum(opencl.run(right).outputs["sums"]) == pytest.approx(384)
    assert str(right) != str(kernel(lambda got, expected: True))


def test_a_comparison_that_cannot_work_is_refused():
    with pytest.raises(UsageError, match="compare = 'mean' should be one of"):
        kernel("mean")
    with pytest.raises(UsageError, match="needs a fill"):
        kernel("sum", "int32")


@given(
    st.lists(st.integers(-99, 99), min_size=1, max_size=9).flatmap(
        lambda xs: st.tuples(st.just(xs), st.permutations(xs))
    ),
    st.sampled_from(["sum", "min", "max", "sorted"]),
)
def test_order_and_unwritten_places_do_not_matter_and_values_do(lists, word):
    expected, shuffled = (
        Compared(np.array(lists[0], "f4"), 0.0, 0.0, word),
        np.array(lists[1], "f4"),
    )
    assert expected.fault("y", np.append(shuffled, np.nan)) == ""
    assert "should be" in expected.fault("y", shuffled + 1)
    assert expected.fault("y", shuffled * np.nan) == "wrote nothing to y"
