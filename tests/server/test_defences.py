"""Launches that must not reach the driver as written, and errors that come late."""

import dataclasses

import pyopencl as cl
import pytest

from remote_tune import Buffer, Kernel, Launch, Program, Role
from remote_tune.program.trial import Timing, Trial
from remote_tune.server import opencl
from remote_tune.server.backend import ProgramFailure
from remote_tune.server.driver import Driver, find_drivers
from remote_tune.server.trial_runner import TrialRunner
from tests.support import programs
from tests.support.programs import HEAVY, doubles, opencl_program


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


def test_a_failure_in_an_events_status_is_found():
    event = cl.UserEvent(find_drivers()[0].queue.context)
    event.set_status(-5)
    with pytest.raises(ProgramFailure, match=r"CL_OUT_OF_RESOURCES \(-5\)") as failure:
        opencl.span(event, 128)
    assert failure.value.measurement.refused_group == 128


def test_a_failure_in_the_profiling_query_is_found():
    queue = cl.CommandQueue(find_drivers()[0].queue.context)  # profiling is off
    with pytest.raises(ProgramFailure, match="PROFILING_INFO_NOT_AVAILABLE"):
        opencl.span(cl.enqueue_marker(queue), 8)


class TimedEvent:
    """A real event, on a clock where each work-group takes a set time."""

    def __init__(self, event, start, end):
        self._event = event
        self.profile = type("Profile", (), {"start": start, "end": end})

    def __getattr__(self, name):
        return getattr(self._event, name)


class SlowDriver(Driver):
    def __init__(self, group_ms):
        super().__init__(find_drivers()[0].device)
        self.group_ms, self.launches_ms = group_ms, []

    def enqueue(self, kernel, compiled, size, local, offset):
        start = sum(self.launches_ms)
        self.launches_ms.append(size[0] // local[0] * self.group_ms)
        event = super().enqueue(kernel, compiled, size, local, offset)
        return TimedEvent(event, start * 1e6, sum(self.launches_ms) * 1e6)


def under_watchdog(driver):
    source = "__kernel void k(__global int *y) { y[get_global_id(0)] = get_global_id(0); }"
    launch = Launch("k", ("y",), (800,), (8,), flexible=True, operations=10**9)
    program = Program(
        (Buffer("y", "int32", (800,), Role.OUTPUT),), (Kernel("k", source),), (launch,)
    )
    info = dataclasses.replace(driver.description().opencl, watchdog_s=0.5)
    trial = Trial("t", "", (program,), timing=Timing(1, 1), fetch=("y",))
    stopwatch = TrialRunner(opencl.OpenCLBackend(driver, info), trial, {}, lambda phase: None)
    return stopwatch.measure()[0], stopwatch.outputs


def test_a_long_launch_runs_in_slices_well_under_the_watchdog():
    driver = SlowDriver(group_ms=20)
    measurement, outputs = under_watchdog(driver)
    assert (measurement.latency_ms, measurement.launches[0].groups_per_slice) == (2000, 6)
    assert max(driver.launches_ms) <= 125
    assert list(memoryview(outputs["y"]).cast("i")) == list(range(800))


def test_a_launch_that_cannot_be_sliced_small_enough_is_not_launched():
    driver = SlowDriver(group_ms=300)
    measurement, _ = under_watchdog(driver)
    assert (measurement.outcome, driver.launches_ms) == ("timeout", [300])
    assert "500 ms watchdog" in measurement.message


def test_a_compiler_that_takes_too_long_costs_one_trial(opencl_worker):
    doubling = "".join(f"#define M{n + 1} M{n} M{n}\n" for n in range(40))
    slow = opencl_program(f"\n#define M0\n{doubling} M40")
    assert opencl_worker(slow, build_limit_s=2).message == "still building after 2 s"
    assert opencl_worker(opencl_program(programs.DOUBLE)).outcome == "ok"


def test_a_compiler_that_crashes_costs_one_trial(opencl_worker):
    crashed = opencl_worker(opencl_program("\n#pragma clang __debug crash\n"))
    assert crashed.outcome == "crash"
    assert "while building" in crashed.message
    assert opencl_worker(opencl_program(programs.DOUBLE)).outcome == "ok"
