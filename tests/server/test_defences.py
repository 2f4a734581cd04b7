"""Launches that must not reach the driver as written, and errors that come late."""

from dataclasses import replace

import pytest

from remote_tune.program.trial import Timing
from tests.support import programs
from tests.support.programs import HEAVY, doubles, opencl_program
from tests.support.workers import FakeMali

LONG = opencl_program(programs.DOUBLE, flexible=True, operations=10**9)  # 64 groups


def test_the_simulator_refuses_an_unbounded_launch_as_libmali_does(rk3399):
    assert doubles(rk3399, opencl_program(programs.DOUBLE, 256), guard=False).outcome == "ok"
    done = doubles(rk3399, opencl_program(HEAVY, 256), guard=False)
    assert (done.outcome, done.measurement.refused_group) == ("out_of_resources", 256)
    assert "CL_OUT_OF_RESOURCES (-5)" in done.message
    assert "(-55)" in doubles(rk3399, opencl_program(programs.DOUBLE, 512), guard=False).message


def test_a_flexible_launch_is_shrunk_to_its_kernels_limit(rk3399):
    done = doubles(rk3399, opencl_program(HEAVY, 256, flexible=True))
    (launch,) = done.measurement.launches
    assert (done.outcome, launch.local_size, launch.limit) == ("ok", (64,), 64)


def test_a_fixed_launch_is_refused_with_a_split_that_would_fit(rk3399):
    done = doubles(rk3399, opencl_program(HEAVY, 256))
    assert (done.outcome, done.measurement.not_launched) == ("out_of_resources", True)
    assert done.message.startswith(
        "not launched: k has work-groups of 256 = 256, and its limit is 64"
    )
    assert done.message.endswith("a split of 64 would fit")


def test_local_memory_is_checked_before_launch(rk3399):
    body = "__local float big[9000]; big[i] = x[i]; barrier(CLK_LOCAL_MEM_FENCE); y[i] = big[i] + big[i ^ 1];"
    done = doubles(rk3399, opencl_program(body))
    assert (
        done.message
        == "not launched: k needs 36000 bytes of local memory, and the device has 32768"
    )


def test_a_required_group_is_checked_before_launch(bench):
    program = opencl_program(programs.DOUBLE, flexible=True)
    (kernel,) = program.kernels
    source = kernel.source.replace("void", "__attribute__((reqd_work_group_size(8, 1, 1))) void")
    done = bench.measure(replace(program, kernels=(replace(kernel, source=source),)))
    assert done.not_launched
    assert "reqd_work_group_size 8x1x1, and was given 16:" in done.message


@pytest.mark.parametrize(
    ("fault", "call"), [("late status", "the launch"), ("late profile", "clGetEventProfilingInfo")]
)
def test_a_failure_that_comes_late_is_found(tmp_path, monkeypatch, fault, call):
    with FakeMali(tmp_path, fault=fault).bench(monkeypatch) as bench:
        done = bench.measure(opencl_program(programs.DOUBLE))
    assert (done.outcome, done.refused_group) == ("out_of_resources", 16)
    assert done.message.startswith(f"{call} failed: CL_OUT_OF_RESOURCES (-5)")


def test_a_long_launch_runs_in_slices_well_under_the_watchdog(tmp_path, monkeypatch):
    with (mali := FakeMali(tmp_path, group_ms=20)).bench(monkeypatch) as bench:
        done = bench.measure(LONG)
    assert (done.latency_ms, done.launches[0].groups_per_slice) == (1280, 6)
    assert (max(mali.launches()), sum(mali.launches())) == (6, 2 * 64)


def test_compiling_in_a_launch_is_not_taken_for_a_slow_kernel(tmp_path, monkeypatch):
    with FakeMali(tmp_path, group_ms=20, fault="slow first launches").bench(monkeypatch) as bench:
        done = bench.measure(LONG)
    assert (done.outcome, done.launches[0].groups_per_slice) == ("ok", 6)


def test_a_launch_that_cannot_be_sliced_small_enough_is_not_launched(tmp_path, monkeypatch):
    with (mali := FakeMali(tmp_path, group_ms=300)).bench(monkeypatch) as bench:
        done = bench.measure(LONG)
    assert (done.outcome, done.not_launched, mali.launches()) == ("timeout", True, [1, 1, 1])
    assert "500 ms watchdog" in done.message


def test_a_compiler_that_takes_too_long_costs_one_trial(bench):
    doubling = "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(40))
    slow = opencl_program(f"\n#define M0\n{doubling} M40")
    assert bench.measure(slow, timing=Timing(build_limit_s=2)).message == "still building after 2 s"
    assert bench.measure(opencl_program(programs.DOUBLE)).outcome == "ok"


def test_a_compiler_that_crashes_costs_one_trial(bench):
    crashed = bench.measure(opencl_program("\n#pragma clang __debug crash\n"))
    assert crashed.outcome == "crash"
    assert "while building" in crashed.message
    assert bench.measure(opencl_program(programs.DOUBLE)).outcome == "ok"
