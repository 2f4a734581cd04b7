"""The Program: the one thing that a board knows how to run."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

FRAME = (
    "%frame:"  # before an input's name: its camera's frame, where the converted one is there too
)


class Role(StrEnum):
    INPUT = "input"
    CONSTANT = "constant"  # an input that setup launches may repack ahead of time
    OUTPUT = "output"
    INOUT = "inout"  # an input that is changed in place
    SCRATCH = "scratch"
    LOCAL = "local"  # an OpenCL local-memory argument
    SCALAR = "scalar"  # passed by value
    # Int32s that a run leaves: 0, or which of the Program's errors it met; then results' sizes.
    STATUS = "status"
    SIZE = "size"  # an int32 with a dimension's present size; there is one for each, in order
    STATE = "state"  # written in place, and lasts until a reset


class Storage(StrEnum):
    PLAIN = ""
    IMAGE = "image"  # an OpenCL RGBA image: a constant or scratch, shaped (height, width, 4)


@dataclass(frozen=True)
class Buffer:
    name: str
    dtype: str
    shape: tuple[int, ...]
    role: Role
    value: bytes = b""  # of a scalar, little-endian
    storage: Storage = Storage.PLAIN
    # If a size changes from run to run, `shape` has the bounds, and this has a number for each
    # axis: 0 if it is fixed; else an input's dimension, from 1, or a result's place in the status.
    sizes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.item_bytes

    @property
    def is_given(self) -> bool:
        """Whether the caller supplies the contents."""
        return self.role in (Role.INPUT, Role.CONSTANT, Role.INOUT, Role.STATE)

    @property
    def is_result(self) -> bool:
        return self.role in (Role.OUTPUT, Role.INOUT, Role.STATE)


@dataclass(frozen=True)
class Kernel:
    """One entry point. OpenCL kernels carry their own source, so a driver compiles each once."""

    name: str
    source: str = ""
    # What its variables hold at one time, in 32-bit words; 0 unless our compiler wrote it.
    live_words: int = field(default=0, repr=False, compare=False)


@dataclass(frozen=True)
class Launch:
    """One call of a kernel on buffers, by name. CPU launches have no sizes."""

    kernel: str
    args: tuple[str, ...]
    global_size: tuple[int, ...] = ()
    local_size: tuple[int, ...] = ()
    setup: bool = False  # prepares constants: runs once, and is not timed
    flexible: bool = False  # each side of its work-groups may be shrunk to any of its divisors
    operations: int = 0  # a rough count; above 0, the launch may also be run in slices
    label: str = ""  # the layer that it belongs to
    entry: int = 0  # the entry point that it belongs to, unless it is setup


@dataclass(frozen=True)
class Dimension:
    """A size that the caller chooses for each run. Several axes, of several inputs, may have it."""

    name: str
    low: int
    high: int

    @property
    def range(self) -> str:
        return f"{self.low}..{self.high}"


@dataclass(frozen=True)
class Layout:
    """In one entry point, a buffer is laid out as a dense tensor of this shape would be."""

    buffer: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Entry:
    """An entry point for smaller sizes. It has launches of its own, on the same buffers."""

    highs: tuple[int, ...]  # of each dimension
    layouts: tuple[Layout, ...]


class HostKind(StrEnum):
    EXPORT = "export"
    ONNX_RUNTIME = "onnxruntime"
    LITERT = "litert"


@dataclass(frozen=True)
class Host:
    """A library that runs a model in a process of its own. A constant buffer holds each file."""

    kind: HostKind
    library: str
    model: str = ""
    drop_in: str = ""  # an export, for that runtime to load
    threads: int = 1
    subgraph: int = 0  # of a TFLite file


@dataclass(frozen=True)
class Program:
    """Buffers, kernels and an ordered list of launches."""

    buffers: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    launches: tuple[Launch, ...]
    library: bytes = b""  # for a CPU: a shared object with the kernels and our C runtime
    needs: tuple[str, ...] = ()  # the CPU's features that it was compiled for, as Linux names them
    errors: tuple[str, ...] = ()  # what a status of 1, 2 and so on says of a run's inputs
    dimensions: tuple[Dimension, ...] = ()
    entries: tuple[Entry, ...] = ()  # numbered from 1, largest first; entry point 0 takes any size
    host: Host | None = None  # in place of kernels and launches

    @property
    def images(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.storage is Storage.IMAGE)

    @property
    def source(self) -> str:
        """All the OpenCL source, which builds with no options."""
        return "\n".join(dict.fromkeys(kernel.source for kernel in self.kernels))
