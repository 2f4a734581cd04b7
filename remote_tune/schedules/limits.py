"""The bounds that a device's report implies. docs/bounds.md gives the reasons in full."""

from dataclasses import dataclass

import numpy as np

from remote_tune.protocol.devices import Device, Kind, OpenCLInfo
from remote_tune.protocol.errors import UsageError
from remote_tune.protocol.mali import SAFE_GROUP, Family, Mali, mali_of

MALI_MAX_SPLIT = 16
MAX_USEFUL_GROUP = 256


@dataclass(frozen=True)
class Target:
    """A device, and the terms on which it is used."""

    device: Device
    threads: int = 1
    max_split: int | None = None
    present: bool = True  # whether a driver can be asked for each kernel's limit

    def __post_init__(self) -> None:
        if self.max_split is not None and self.max_split < 1:
            raise UsageError("--max-split must be at least 1")


@dataclass(frozen=True)
class Limits:
    kind: Kind
    threads: int  # CPU threads, or OpenCL compute units
    lanes: int  # in one vector
    registers: int  # vector registers; 0 on a GPU, where they are shared among threads
    itemsize: int  # of the type that is computed in
    max_split: int
    max_outputs: int
    legal_group: int = 1
    opencl: OpenCLInfo | None = None
    mali: Mali | None = None
    arch: str = ""  # of a CPU

    @property
    def max_group(self) -> int:
        return min(self.legal_group, MAX_USEFUL_GROUP)

    @property
    def max_item_sizes(self) -> tuple[int, ...]:
        return self.opencl.max_item_sizes if self.opencl else ()

    @classmethod
    def of(cls, target: Target, dtype: str) -> "Limits":
        device, itemsize = target.device, np.dtype(dtype).itemsize
        if device.cpu:
            itemsize = max(itemsize, 4)
            features = device.cpu.features
            width = 64 if "avx512f" in features else 32 if "avx" in features else 16
            registers = 32 if width == 64 or device.cpu.arch == "aarch64" else 16
            lanes = width // itemsize
            split, outputs = target.max_split or 64, registers * lanes
            threads, arch = target.threads, device.cpu.arch
            return cls(Kind.CPU, threads, lanes, registers, itemsize, split, outputs, arch=arch)

        info, mali = device.opencl, mali_of(device)
        assert info
        group = info.max_group
        if not target.present or (mali and mali.family is Family.UNKNOWN):
            group = min(group, SAFE_GROUP)
        if mali:
            lanes, registers, split = 16 // itemsize, 0, MALI_MAX_SPLIT
            outputs = 128 // itemsize  # half of a thread's registers, on every family
            if mali.mesa and mali.family is Family.MIDGARD:
                outputs //= 2  # Mesa gives a kernel 8 of the 16 registers
        elif info.is_gpu:
            lanes, registers, split, outputs = 16 // itemsize, 0, 16, 256 // itemsize
        else:
            lanes = min(16, max(1, max(info.float_lanes, 4) * 4 // itemsize))
            registers = 16 if info.float_lanes == 8 else 32
            split, outputs = 64, registers * lanes
        units, split = info.compute_units, target.max_split or split
        return cls(
            Kind.OPENCL, units, lanes, registers, itemsize, split, outputs, group, info, mali
        )
