import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remote_tune.search import space as space_module
from remote_tune.search.space import Space
from remote_tune.search.strategy import Experience, Search

GRID = np.array(list(itertools.product(range(10), repeat=4)), np.float32)
COSTS = 1 + ((GRID - [7, 2, 5, 3]) ** 2).sum(axis=1) / 4


def best_after(trials, seed, experience=None, is_estimate=True):
    search, best = Search(GRID, 4, seed, is_estimate=is_estimate), np.inf
    if experience:
        search.learn_from(experience)
    for _ in range(trials):
        row = search.ask()
        search.tell(row, None if GRID[row, 0] == 9 else COSTS[row])
        best = min(best, COSTS[row])
    return best


def test_the_model_beats_chance():
    chance = [np.random.default_rng(seed).choice(COSTS, 64).min() for seed in range(200)]
    assert np.mean([best_after(64, seed) for seed in range(5)]) - 1 < (np.mean(chance) - 1) / 2


def test_with_no_estimate_the_best_is_found_in_few_trials():
    assert np.mean([best_after(32, seed, is_estimate=False) for seed in range(3)]) < 1.3


def test_experience_shortens_the_search():
    rows = np.random.default_rng(0).choice(len(GRID), 200)
    past = Experience(GRID[rows], 1 / COSTS[rows])
    warm, cold = ([best_after(8, seed, given) for seed in range(5)] for given in (past, None))
    assert np.mean(warm) < np.mean(cold)


def test_a_seed_fixes_the_order():
    assert best_after(24, 3) == best_after(24, 3)


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 5), st.booleans(), st.booleans())
def test_each_allowed_row_is_asked_exactly_once(size, at_once, all_fail, is_estimate):
    search, asked = Search(GRID[:size], 4, 0, 1 / COSTS[:size], is_estimate), []
    search.forbid(np.arange(size) % 7 == 6)
    search.suggest([0, 0])
    while rows := [row for _ in range(at_once) if (row := search.ask()) is not None]:
        asked += rows
        for row in rows:
            search.tell(row, None if all_fail else COSTS[row])
    assert asked[0] == 0
    assert sorted(asked) == [row for row in range(size) if row % 7 != 6]


def test_a_space_counts_what_each_bound_removed():
    space = Space()
    space.knob("a", range(10))
    space.bound("small", "", lambda a: a < 4)
    space.knob("b", range(5))
    space.bound("apart", "", lambda a, b: a != b)
    assert ([bound.removed for bound in space.bounds], len(space)) == ([30, 4], 16)
    assert space.config(space.find({"b": 1, "a": 3})) == {"a": 3, "b": 1}
    assert space.find({"a": 1, "b": 1}) is None


def test_a_huge_space_is_sampled():
    space = Space()
    for name in "abcdefghij":
        space.knob(name, range(100))
    space.bound("half", "", lambda a: a < 50)
    assert len(space) <= space_module.MAX_ROWS
    assert space.size == pytest.approx(100**10 / 2, rel=0.05)
