"""Running a Program's OpenCL launches without tripping the driver or its watchdog."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyopencl as cl

from remote_tune.devices.device import OpenCLInfo
from remote_tune.program import geometry
from remote_tune.program.geometry import SLOWEST_OPERATIONS_PER_S, Size
from remote_tune.program.program import Buffer, Kernel, Launch, Program, Role
from remote_tune.program.trial import LaunchReport, Outcome, Trial
from remote_tune.server.backend import BUILDING, RUNNING, Announce, NotLaunched, ProgramFailure
from remote_tune.server.driver import DeviceMemory, Driver, checked, failure

MAX_QUEUED = 8  # an RK3588 hangs or runs out of memory with many more (apache/tvm#16276)
SLICE_SHARE = 0.25  # of the watchdog's limit; the rest is margin for a clock that drops
SLICE_GROWTH = 8


@dataclass
class Step:
    """A launch with its arguments set and its size settled."""

    launch: Launch
    kernel: Kernel
    compiled: Any
    local: Size
    limit: int
    groups_per_slice: int = 0

    @property
    def groups(self) -> int:
        return geometry.group_count(self.launch.global_size, self.local)


class OpenCLBackend:
    def __init__(self, driver: Driver, info: OpenCLInfo) -> None:
        self._driver, self._info = driver, info

    def allocate(self, nbytes: int) -> DeviceMemory:
        return self._driver.allocate(nbytes)

    def load(
        self, program: Program, memory: Mapping[str, Any], trial: Trial, announce: Announce
    ) -> "OpenCLExecutable":
        kernels = {kernel.name: kernel for kernel in program.kernels}
        arguments = {buffer.name: _argument(buffer, memory) for buffer in program.buffers}
        steps = []
        for launch in program.launches:
            announce(BUILDING)
            kernel = kernels[launch.kernel]
            compiled = self._driver.compile(kernel)
            _set_arguments(compiled, launch, arguments)
            with checked():
                limit = self._driver.kernel_limit(kernel, compiled)
                local = launch.local_size if trial.unguarded else self._fit(launch, compiled, limit)
            steps.append(Step(launch, kernel, compiled, local, limit))
        return OpenCLExecutable(self._driver, steps, arguments, self._info.watchdog_s, announce)

    def _fit(self, launch: Launch, compiled: Any, limit: int) -> Size:
        """Hold a launch to the smaller of the device's and the compiled kernel's limits."""
        info, local = self._info, launch.local_size
        if (used := self._driver.local_memory_used(compiled)) > info.local_memory_bytes:
            raise NotLaunched(
                Outcome.OUT_OF_RESOURCES,
                f"{launch.kernel} needs {used} bytes of local memory, "
                f"and the device has {info.local_memory_bytes}",
            )
        required = self._driver.required_group(compiled)
        if any(required) and required != (*local, 1, 1)[:3]:
            raise NotLaunched(
                Outcome.OUT_OF_RESOURCES,
                f"{launch.kernel} has reqd_work_group_size {_sides(required)}, and "
                f"was given {_sides(local)}: set local to match",
            )
        fitting = geometry.shrink(local, limit, info.max_item_sizes)
        if fitting != local and not launch.flexible:
            raise NotLaunched(
                Outcome.OUT_OF_RESOURCES,
                f"{launch.kernel} has work-groups of {_sides(local)} = "
                f"{math.prod(local)}, and its limit is {limit} (at most "
                f"{_sides(info.max_item_sizes)}); a split of {_sides(fitting)} would fit",
                refused_group=limit + 1 if math.prod(local) > limit else 0,
            )
        return fitting


def _sides(size: Sequence[int]) -> str:
    return "x".join(map(str, size))


def _argument(buffer: Buffer, memory: Mapping[str, DeviceMemory]) -> Any:
    if buffer.role is Role.SCALAR:
        return buffer.value
    if buffer.role is Role.LOCAL:
        return cl.LocalMemory(buffer.nbytes)
    return memory[buffer.name].buffer


def _set_arguments(compiled: Any, launch: Launch, arguments: Mapping[str, Any]) -> None:
    if compiled.num_args != len(launch.args):
        message = f"{launch.kernel} takes {compiled.num_args} arguments, not {len(launch.args)}"
        raise ProgramFailure(Outcome.COMPILE_ERROR, message)
    for index, name in enumerate(launch.args):
        try:
            compiled.set_arg(index, arguments[name])
        except cl.Error as error:
            message = f"{name} does not suit argument {index + 1} of {launch.kernel}: {error}"
            raise ProgramFailure(Outcome.COMPILE_ERROR, message) from None


def span(event: Any, group: int) -> tuple[int, int]:
    """Wait for an event. A failure may show only in its status or in its profiling query."""
    try:
        event.wait()
    except cl.Error as error:
        status = event.command_execution_status  # more telling than the wait's own code
        raise failure("the launch", status if status < 0 else error.code, group) from None
    with checked(group):
        if (status := event.command_execution_status) < 0:
            raise failure("the launch", status, group)
        start, end = event.profile.start, event.profile.end
    if end < start:
        raise ProgramFailure(Outcome.CRASH, "the driver's timestamps run backwards")
    return start, end


class OpenCLExecutable:
    def __init__(
        self,
        driver: Driver,
        steps: list[Step],
        arguments: object,
        watchdog_s: float,
        announce: Announce,
    ) -> None:
        self._driver, self._steps, self._announce = driver, steps, announce
        self._arguments = arguments  # a kernel does not keep its buffers alive
        self._watchdog_ms = watchdog_s * 1e3

    def first_run(self) -> float:
        times_ms = [(step, self._first_launch(step)) for step in self._steps]
        return max(sum(time_ms for step, time_ms in times_ms if not step.launch.setup), 1e-6)

    def sample(self) -> float:
        return self._run([step for step in self._steps if not step.launch.setup])

    def reports(self, timed: bool) -> tuple[LaunchReport, ...]:
        reports = []
        for step in self._steps:
            time_ms = 0.0
            if timed and not step.launch.setup:
                self._announce(RUNNING)
                time_ms = statistics.median(self._run([step]) for _ in range(3))
            reports.append(LaunchReport(step.local, step.limit, step.groups_per_slice, time_ms))
        return tuple(reports)

    def close(self) -> None:
        self._steps.clear()

    def _first_launch(self, step: Step) -> float:
        """Feel the way in growing slices, if the launch might outlast the watchdog."""
        launch, budget_ms = step.launch, self._watchdog_ms * SLICE_SHARE
        if not budget_ms or launch.operations / SLOWEST_OPERATIONS_PER_S * 1e3 < 2 * budget_ms:
            return self._watched(step, (), launch.global_size)
        done, most, total_ms, safe = 0, 1, 0.0, 1
        while done < step.groups:
            offset, size = geometry.slice_at(launch.global_size, step.local, done, most)
            groups = geometry.group_count(size, step.local)
            time_ms = self._watched(step, offset, size)
            if groups == 1 and time_ms > 2 * budget_ms:
                raise NotLaunched(
                    Outcome.TIMEOUT,
                    f"one work-group of {launch.kernel} takes {time_ms:.0f} ms, "
                    f"too near the GPU's {self._watchdog_ms:.0f} ms watchdog",
                )
            done, total_ms = done + groups, total_ms + time_ms
            safe = max(1, int(done * budget_ms / max(total_ms, 1e-6)))
            most = min(most * SLICE_GROWTH, safe)
        step.groups_per_slice = safe if safe < step.groups else 0
        return total_ms

    def _watched(self, step: Step, offset: Size, size: Size) -> float:
        """Drivers may compile at the first launch, so the run's clock starts when the run does."""
        self._announce(BUILDING)
        event = self._enqueue(step, offset, size)
        with checked(math.prod(step.local)):
            self._driver.queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(0.0005)
        self._announce(RUNNING)
        start, end = span(event, math.prod(step.local))
        return (end - start) / 1e6

    def _run(self, steps: list[Step]) -> float:
        spans: list[tuple[int, int]] = []
        queued: list[tuple[Any, int]] = []

        def drain() -> None:
            # Waiting on the last one first keeps this thread off the cores until all are done.
            last = span(*queued.pop())
            spans.extend([*(span(*entry) for entry in queued), last])
            queued.clear()

        for step in steps:
            most = step.groups_per_slice or step.groups
            for offset, size in geometry.slices(step.launch.global_size, step.local, most):
                if len(queued) == MAX_QUEUED:
                    drain()
                queued.append((self._enqueue(step, offset, size), math.prod(step.local)))
        drain()
        return max((spans[-1][1] - spans[0][0]) / 1e6, 1e-6)

    def _enqueue(self, step: Step, offset: Size, size: Size) -> Any:
        with checked(math.prod(step.local)):
            return self._driver.enqueue(step.kernel, step.compiled, size, step.local, offset)
