"""A real OpenCL device held to a board's limits. It imitates the refusals, never the speed."""

import dataclasses
import math
import re
from typing import Any

from remote_tune.devices import mali
from remote_tune.devices.device import Device
from remote_tune.devices.profiles import Profile
from remote_tune.program.geometry import Size
from remote_tune.program.program import Kernel
from remote_tune.server.driver import Driver, failure

ITEM_BYTES = {"half": 2, "float": 4, "double": 8, "int": 4, "uint": 4}
DECLARATION = re.compile(
    r"(?<!local )\b(half|float|double|u?int)(\d*) +(\w+)((?: *\[\d+\])*) *[=;,]"
)


def accumulator_bytes(source: str) -> int:
    """Private arrays, and floating-point variables that are added to."""
    total = 0
    added_to = set(re.findall(r"(\w+) *\+=", source))
    for kind, lanes, name, extents in set(DECLARATION.findall(source)):
        if extents or (name in added_to and "int" not in kind):
            count = math.prod(map(int, re.findall(r"\d+", extents)))
            total += ITEM_BYTES[kind] * int(lanes or 1) * count
    return total


class SimulatedDriver(Driver):
    def __init__(self, real: Driver, profile: Profile) -> None:
        super().__init__(real.device)
        self._profile, self._gpu = profile, profile.board.devices[0]
        assert self._gpu.opencl
        self._info, self._mali = self._gpu.opencl, mali.mali_of(self._gpu)

    def description(self) -> Device:
        real = super().description()
        return dataclasses.replace(
            self._gpu,
            dtypes=tuple(dtype for dtype in self._gpu.dtypes if dtype in real.dtypes),
            memory_bytes=min(self._gpu.memory_bytes, real.memory_bytes),
            max_buffer_bytes=min(self._gpu.max_buffer_bytes, real.max_buffer_bytes),
            simulated=self._profile.name,
            timed_on=real.name,
        )

    def kernel_limit(self, kernel: Kernel, compiled: Any) -> int:
        return min(super().kernel_limit(kernel, compiled), self._modelled_limit(kernel))

    def enqueue(self, kernel: Kernel, compiled: Any, size: Size, local: Size, offset: Size) -> Any:
        call, group = "simulated clEnqueueNDRangeKernel", math.prod(local)
        if any(map(int.__gt__, local, self._info.max_item_sizes)):
            raise failure(call, -55, group)
        if group > self._info.max_group:
            raise failure(call, -54, group)
        if group > self._modelled_limit(kernel):
            raise failure(call, -54 if self._mali and self._mali.mesa else -5, group)
        if self.local_memory_used(compiled) > self._info.local_memory_bytes:
            raise failure(call, -5)
        return super().enqueue(kernel, compiled, size, local, offset)

    def _modelled_limit(self, kernel: Kernel) -> int:
        if self._mali is None:
            return self._info.max_group
        return self._mali.kernel_limit(accumulator_bytes(kernel.source), self._info.max_group)
