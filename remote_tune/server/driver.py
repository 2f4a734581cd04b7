"""One OpenCL device: its description, its compiler, its memory and its queue."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from remote_tune.devices import mali
from remote_tune.devices.device import Device, OpenCLInfo
from remote_tune.program.geometry import Size
from remote_tune.program.program import Kernel
from remote_tune.program.trial import Outcome
from remote_tune.server.backend import GUARD_BYTES, Bytes, ProgramFailure

RESOURCE_ERRORS = {-4, -5, -6, -54, -55, -61}
CACHED_PROGRAMS = 48

PROBE = """#pragma OPENCL EXTENSION cl_khr_fp{bits} : enable
__kernel void probe(__global {name}4 *x) {{ x[0] = x[0] * x[1] + x[2]; }}"""

warnings.filterwarnings("ignore", category=cl.CompilerWarning)


def failure(call: str, code: int, group: int = 0) -> ProgramFailure:
    message = f"{call} failed: CL_{cl.status_code.to_string(code, 'ERROR_%d')} ({code})"
    if code not in RESOURCE_ERRORS:
        return ProgramFailure(Outcome.CRASH, message)
    if group:
        message += f", with {group} work-items in a group"
    return ProgramFailure(Outcome.OUT_OF_RESOURCES, message, group)


@contextlib.contextmanager
def checked(group: int = 0) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise failure(error.routine, error.code, group) from None


class DeviceMemory:
    def __init__(self, queue: Any, nbytes: int) -> None:
        self._queue = queue
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        with checked():
            self._guarded = cl.Buffer(queue.context, flags, nbytes + 2 * GUARD_BYTES)
            self.buffer = self._guarded.get_sub_region(GUARD_BYTES, nbytes)

    @contextlib.contextmanager
    def mapped(self) -> Iterator[Bytes]:
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        with checked():
            array, _ = cl.enqueue_map_buffer(
                self._queue, self._guarded, flags, 0, (self._guarded.size,), np.uint8
            )
            try:
                yield array
            finally:
                array.base.release(self._queue).wait()


class Driver:
    """The calls that a simulator imitates are `description`, `kernel_limit` and `enqueue`."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self._program = functools.lru_cache(CACHED_PROGRAMS)(self._build)

    @functools.cached_property
    def queue(self) -> Any:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(cl.Context([self.device]), properties=profiling)

    def description(self) -> Device:
        device = self.device
        name, platform = device.name.strip(), device.platform.name.strip()
        model = mali.identify(name, platform)
        # libmali puts its release (r18p0) in the device's version, and only "1.2" in the driver's.
        version = f"{device.driver_version} {device.version}" if model else device.driver_version
        info = OpenCLInfo(
            platform=platform,
            driver=version.strip(),
            is_gpu=bool(device.type & cl.device_type.GPU),
            compute_units=device.max_compute_units,
            max_group=device.max_work_group_size,
            max_item_sizes=tuple(device.max_work_item_sizes[:3]),
            local_memory_bytes=device.local_mem_size,
            float_lanes=device.native_vector_width_float,
            watchdog_s=model.watchdog_s if model else 0.0,
        )
        # The T628 computes in half precision without listing the extension.
        half = (model or "cl_khr_fp16" in device.extensions) and self._compiles("half", 16)
        double = "cl_khr_fp64" in device.extensions and self._compiles("double", 64)
        dtypes = ("float32", *["float16"] * half, *["float64"] * double)
        return Device(name, dtypes, device.global_mem_size, device.max_mem_alloc_size, opencl=info)

    def allocate(self, nbytes: int) -> DeviceMemory:
        return DeviceMemory(self.queue, nbytes)

    def compile(self, kernel: Kernel) -> Any:
        program = self._program(kernel.source)
        try:
            return cl.Kernel(program, kernel.name)
        except cl.Error as error:
            message = f"no kernel {kernel.name} can be made from the source: {error}"
            raise ProgramFailure(Outcome.COMPILE_ERROR, message) from None

    def kernel_limit(self, kernel: Kernel, compiled: Any) -> int:
        info = cl.kernel_work_group_info.WORK_GROUP_SIZE
        # Mesa can state a kernel limit above its device limit.
        return min(compiled.get_work_group_info(info, self.device), self.device.max_work_group_size)

    def local_memory_used(self, compiled: Any) -> int:
        return compiled.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, self.device)

    def required_group(self, compiled: Any) -> Size:
        """Zeros, unless the kernel has reqd_work_group_size."""
        info = cl.kernel_work_group_info.COMPILE_WORK_GROUP_SIZE
        return tuple(compiled.get_work_group_info(info, self.device))

    def enqueue(self, kernel: Kernel, compiled: Any, size: Size, local: Size, offset: Size) -> Any:
        start = offset if any(offset) else None
        return cl.enqueue_nd_range_kernel(self.queue, compiled, size, local, start)

    def _build(self, source: str) -> Any:
        # PyOpenCL's public wrapper adds options and a disk cache, and drops a failed build's log.
        program = cl._cl._Program(self.queue.context, source)
        try:
            program._build(options=b"", devices=[self.device])
        except cl.Error as error:
            log = program.get_build_info(self.device, cl.program_build_info.LOG).strip()
            raise ProgramFailure(Outcome.COMPILE_ERROR, log or str(error)) from None
        return program

    def _compiles(self, name: str, bits: int) -> bool:
        try:
            self._build(PROBE.format(name=name, bits=bits))
        except ProgramFailure:
            return False
        return True


def find_drivers() -> list[Driver]:
    """GPUs first, the largest of them first. Empty platforms are passed over."""
    devices = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                devices += [d for d in platform.get_devices() if d.compiler_available]
    devices.sort(key=lambda d: (not d.type & cl.device_type.GPU, -d.max_compute_units))
    return [Driver(device) for device in devices]


def empty_platforms() -> list[str]:
    used = {driver.device.platform.name for driver in find_drivers()}
    try:
        return [platform.name for platform in cl.get_platforms() if platform.name not in used]
    except cl.Error:
        return []
