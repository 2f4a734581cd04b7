"""Whether a workload or a model suits a device: its types, and its memory."""

from collections.abc import Iterable

from remote_tune.errors import Error, UsageError, option
from remote_tune.graph.model import Model
from remote_tune.program.program import Buffer
from remote_tune.schedules.limits import Target
from remote_tune.workloads.base import Operator, Workload
from remote_tune.workloads.custom.kernel import OpenCLKernel

GUARDS_BYTES = 8192
MEMORY_SHARE = 0.75
SMALLER = "use a smaller shape"


def check_weights_fit(model: Model, target: Target) -> None:
    device, nbytes = target.device, model.weight_bytes // (2 if model.is_halved else 1)
    if nbytes > (room := int(device.memory_bytes * MEMORY_SHARE)):
        raise Error(
            f"{model} has {nbytes >> 20} MiB of weights, and {device.name} allows "
            f"{room >> 20} MiB: use a smaller model, or one with fewer bits"
        )


def check_bounds_fit(model: Model, buffers: Iterable[Buffer], target: Target) -> None:
    """Raise Error if a model's tensors, laid out for its bounds, are more than a device holds."""
    device, sizes = target.device, [buffer.nbytes + GUARDS_BYTES for buffer in buffers]
    room = int(device.memory_bytes * MEMORY_SHARE)
    for what, size, most in (
        ("its tensors", sum(sizes), room),
        ("a tensor", max(sizes, default=0), device.max_buffer_bytes),
    ):
        if size > most:
            raise Error(
                f"{model} needs {size >> 20} MiB for {what}, and {device.name} allows "
                f"{most >> 20} MiB: {way_to_shrink(model)}"
            )


def way_to_shrink(model: Model) -> str:
    graph, ranges = model.imported.graph, [f"{x.name} {x.range}" for x in model.dimensions]
    bounds = ", ".join(ranges) or f"{option('max_length')} {graph.max_length}"
    return f"lower its bounds ({bounds})" if graph.sizes.limits else SMALLER


def check_fit(workload: Workload, target: Target, if_too_large: str = SMALLER) -> None:
    device = target.device
    if isinstance(workload, OpenCLKernel) and not device.opencl:
        cure = option("device", "opencl")
        raise UsageError(f"{workload.name} is an OpenCL kernel, and needs {cure}")
    name = f"{device.name}, as simulated on {device.timed_on}," if device.simulated else device.name
    # Our own kernels need only load and store float16, which any device can.
    dtypes = (*device.dtypes, "float16") if isinstance(workload, Operator) else device.dtypes
    for tensor in workload.tensors:
        if tensor.dtype.startswith("float") and tensor.dtype not in dtypes:
            cure = f"use float32, or {option('device', 'cpu')}" if device.opencl else "use float32"
            raise Error(f"{name} has no {tensor.dtype}: {cure}")
        if tensor.nbytes + GUARDS_BYTES > device.max_buffer_bytes:
            raise Error(
                f"{tensor.name} takes {tensor.nbytes >> 20} MiB of memory, and {name} allows a "
                f"buffer {device.max_buffer_bytes >> 20} MiB: {if_too_large}"
            )
    # The board holds each tensor twice: in its cache, and in the device's buffer.
    if (total := 2 * sum(t.nbytes for t in workload.tensors)) > device.memory_bytes * MEMORY_SHARE:
        raise Error(
            f"the tensors and their checks take {total >> 20} MiB, too much of the "
            f"{device.memory_bytes >> 20} MiB of memory that {name} has: {if_too_large}"
        )
