import asyncio
import math

import numpy as np
import pytest

import remote_tune
from remote_tune import Outcome
from remote_tune.devices.profiles import load_profile
from remote_tune.program.trial import Measurement, Result
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.templates.matmul import TiledMatmul
from remote_tune.server.agent import Runner
from tests.support.boards import scripted_session, stand_in, taking
from tests.support.farm import stored, wait_for

SMALL = "matmul a=48x40 b=40x32"


def test_trials_is_a_total_and_run_uses_the_winner(home, cpu):
    assert not cpu.run(SMALL).tuned
    first, second, third = (cpu.tune(SMALL, trials=count) for count in (10, 14, 14))
    assert [(r.trials, r.new_trials) for r in (first, second, third)] == [
        (10, 10),
        (14, 4),
        (14, 0),
    ]
    assert third.confirmed
    assert third.best_ms <= third.default_ms
    assert [ms for _, ms in first.curve] == sorted((ms for _, ms in first.curve), reverse=True)
    a, b = np.ones((48, 40), "f4"), np.full((40, 32), 2, "f4")
    done = cpu.run(SMALL, {"a": a, "b": b})
    assert (done.tuned, done.schedule) == (True, third.winner.describe())
    assert (done.outputs["output"] == 80).all()


def test_simulated_records_never_stand_in_for_another_device(home, rk3399, opencl):
    result = rk3399.tune(SMALL, trials=2)
    assert result.simulated
    assert "simulated rk3399 (timed on" in str(result)
    assert not opencl.run(SMALL).tuned


def test_a_space_smaller_than_the_budget_ends_by_itself(home, cpu):
    result = cpu.tune("matmul a=1x1 b=1x1", trials=1000)
    assert 0 < result.trials < 1000
    assert result.outcomes == {"ok": result.trials}


def test_a_list_spends_its_budget_where_the_time_is(farm):
    def measure(program):
        return taking(max(buffer.nbytes for buffer in program.buffers) / 1e5)

    with scripted_session(farm, measure) as session:
        small, large = session.tune_all([SMALL, "matmul a=256x256 b=256x256", SMALL], trials=16)
    assert small.trials + large.trials == 16
    assert 1 <= small.trials < large.trials


def test_with_no_time_the_default_is_still_measured(home, cpu):
    result = cpu.tune(SMALL, time_s=0.001)
    assert (result.trials, result.best_ms) == (1, result.default_ms)


def test_it_works_inside_a_running_event_loop(home, cpu):
    async def cell():
        return cpu.tune(SMALL, trials=2)

    assert asyncio.run(cell()).trials == 2


def test_kernels_that_write_nothing_or_do_not_build_cannot_win(home, cpu, monkeypatch):
    class Sabotaged(TiledMatmul):
        def emit(self, builder, workload, limits, config, tensors):
            if config["tile_rows"] % 3 == 0:
                return super().emit(builder, workload, limits, config, tensors)
            if config["tile_rows"] % 3 == 1:
                raise RuntimeError("no such loop")
            with builder.kernel(f"idle{config['tile_rows']}", "float32", 1) as k:
                k.load(tensors["a"], 0)
            return None

    monkeypatch.setattr("remote_tune.schedules.candidates.TEMPLATES", [Sabotaged()])
    result = cpu.tune(SMALL, trials=24)
    assert set(result.outcomes) == {"ok", "wrong_result", "compile_error"}
    assert {f.message for f in result.failures} == {
        "wrote nothing to output",
        "RuntimeError: no such loop",
    }
    assert result.winner.config["tile_rows"] % 3 == 0
    assert all(r.measurement.latency_ms is None for r in stored() if r.config["tile_rows"] % 3)


class LyingDriver(Runner):
    """States a high limit, then refuses any work-group above 16 once it is launched."""

    board = load_profile("rk3399").board

    def run(self, trial, blobs):
        def measure(program):
            group = math.prod(program.launches[-1].local_size)
            if group > 16:
                return Measurement(Outcome.OUT_OF_RESOURCES, "-5", refused_group=group)
            return Measurement(Outcome.OK, samples_ms=(1 + 1 / group,))

        return Result(trial.id, tuple(map(measure, trial.programs))), {}


def test_after_a_refusal_the_search_stays_under_that_size_for_kernels_like_it(farm):
    with stand_in(farm.address, farm.token("board"), LyingDriver()):
        wait_for(farm.boards)
        with farm.session() as session:
            session.tune("matmul a=128x64 b=64x128", trials=8)
            earlier = stored()
            result = session.tune("matmul a=128x64 b=64x128", trials=60)

    def size(record):
        tile = math.prod(value for name, value in record.config.items() if name.startswith("tile"))
        return record.config["group_x"] * record.config["group_y"], tile

    refused = [size(r) for r in earlier if r.measurement.outcome == "out_of_resources"]
    assert refused
    for group, tile in map(size, stored()[len(earlier) :]):
        assert not any(group >= bad_group and tile >= bad_tile for bad_group, bad_tile in refused)
    assert result.winner.config["group_x"] * result.winner.config["group_y"] <= 16


def test_a_winner_whose_group_was_shrunk_is_named_by_the_size_that_ran(home, rk3399, monkeypatch):
    heaviest = property(lambda c: int(np.nanargmax(c.column("outputs") * c.column("group"))))
    monkeypatch.setattr(Candidates, "default", heaviest)
    result = rk3399.tune("matmul a=256x64 b=64x256", trials=1)
    (record,) = stored()
    asked = record.config["group_x"] * record.config["group_y"]
    x, y = result.winner.group.values()
    assert x * y == record.work_group <= record.group_limit < asked
    assert result.winner.describe().endswith(f"work-groups of {x} x {y}")
    assert result.winner.describe() in str(rk3399.run("matmul a=256x64 b=64x256"))


def test_wrong_arrays_are_refused_and_never_converted(cpu):
    for inputs, cause in [
        ({"a": np.ones((48, 40))}, "a is float64, and must be float32"),
        ({"a": np.ones((40, 48), "f4")}, "a has the shape 40x48, and must have 48x40"),
        ({"c": np.ones(1, "f4")}, "no tensor is named 'c': choose from a, b"),
    ]:
        with pytest.raises(remote_tune.UsageError, match=cause):
            cpu.run(SMALL, inputs)


def test_every_public_name_loads():
    assert all(hasattr(remote_tune, name) for name in remote_tune.__all__)
