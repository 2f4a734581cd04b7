"""Choices of the CPU's templates that small random shapes do not reach."""

import numpy as np
import pytest

from remote_tune.schedules.candidates import Candidates
from remote_tune.workloads.parsing import parse_operator
from tests.support.strategies import run_candidate


@pytest.mark.parametrize("depth_blocks", [1, 2])
def test_fetching_ahead_past_the_weights_end_changes_no_value(cpu, depth_blocks):
    candidates = Candidates(parse_operator("matmul a=13x200 b=200x70 constant=b"), cpu.target)
    suits = (candidates.column("prefetch") == 1) & (candidates.column("block_panels") > 1)
    suits &= candidates.column("depth_blocks") == depth_blocks
    candidate = candidates[int(np.argmax(candidates.prior * suits))]
    assert candidate.config["prefetch"] == 1
    run_candidate(cpu, candidate)


@pytest.mark.parametrize(("left", "right"), [(127, 64), (127, -64), (-128, -64)])
def test_weights_of_a_reduced_range_do_not_saturate(cpu, left, right):
    workload = parse_operator("matmul a=7x67 b=67x19 dtype=int8 reduce_range=yes")
    inputs = {"a": np.full((7, 67), left, np.int8), "b": np.full((67, 19), right, np.int8)}
    candidates = Candidates(workload, cpu.target)
    done = run_candidate(cpu, candidates[candidates.default], inputs)
    assert (done.outputs["output"] == 67 * left * right).all()
