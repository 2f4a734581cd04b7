"""The multiply-add instruction of each kind of core, as data. The first row that suits is used."""

from dataclasses import dataclass

import numpy as np

from remote_tune.devices.device import CpuInfo
from remote_tune.expressions.nodes import Expr, Node, splat
from remote_tune.workloads.numerics import Numerics


@dataclass(frozen=True)
class MicroKernel:
    """One instruction adds a scalar times a vector to a vector of sums."""

    name: str
    multiplied: str
    summed: str
    vector_bytes: int
    registers: int  # vector registers; 0 on a GPU, where they are shared among threads
    arch: str = ""
    feature: str = ""

    @property
    def lanes(self) -> int:
        return self.vector_bytes // np.dtype(self.summed).itemsize

    def numerics(self, stored: str) -> Numerics:
        return Numerics(stored, self.multiplied, self.summed)

    def multiply_add(self, total: Node, scalar: Node, vector: Node) -> Expr:
        return splat(scalar, vector.lanes) * vector + total


CPU_MICROKERNELS = tuple(
    MicroKernel(name, dtype, dtype, *facts)
    for dtype in ("float32", "float64")
    for name, *facts in (  # type: ignore[arg-type]
        ("AVX-512", 64, 32, "x86_64", "avx512f"),
        ("AVX", 32, 16, "x86_64", "avx"),
        ("A64 FMLA", 16, 32, "aarch64"),
        ("128-bit", 16, 16),
    )
)


def cpu_microkernel(cpu: CpuInfo, stored: str) -> MicroKernel:
    """Halves are widened as they are loaded."""
    return next(
        row
        for row in CPU_MICROKERNELS
        if row.multiplied == stored.replace("float16", "float32")
        and row.arch in ("", cpu.arch)
        and row.feature in ("", *cpu.features)
    )


def opencl_microkernel(stored: str, vector_bytes: int, registers: int) -> MicroKernel:
    most = 16 * np.dtype(stored).itemsize  # OpenCL C has no longer vector
    return MicroKernel("OpenCL mad", stored, stored, min(vector_bytes, most), registers)
