"""Collects buffers and kernels into a Program."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from remote_tune.compiler.backend import Printed, backend_of
from remote_tune.compiler.kernel import KernelWriter
from remote_tune.compiler.opencl.groups import GroupWriter
from remote_tune.compiler.tensor import TEXEL, Tensor
from remote_tune.devices.device import Device
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.nodes import Expr
from remote_tune.program.program import Buffer, Launch, Program, Role, Storage
from remote_tune.spilling import spilled

T = TypeVar("T")

MIN_SHARED_OPERATIONS = 1 << 15  # below this, waking the other threads costs more than it saves


class ProgramBuilder:
    """Builders of one workload's candidates may share `stages`, which starts empty."""

    def __init__(self, device: Device, threads: int, stages: dict[Any, Any] | None = None) -> None:
        self.device, self.threads, self._stages = device, threads, stages
        self.backend = backend_of(device)
        self.label = ""  # given to the launches that follow
        self.guard: Expr = True  # unless it holds in a run, they do nothing
        self._made: dict[Hashable, Any] = {}
        self._known: dict[str, Array] = {}
        self._buffers: dict[str, Buffer] = {}
        self._kernels: dict[str, Printed] = {}
        self._launches: list[Launch] = []

    def declare(self, buffer: Buffer, hint: str = "") -> Tensor:
        """Add a buffer. Its hint names it in source code, where its own name never goes."""
        self._buffers[buffer.name] = buffer
        return Tensor.dense(buffer.name, hint or "data", buffer.dtype, buffer.shape)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Call `make`, which adds launches, unless an earlier layer did so for the same key."""
        if (key := (key, self.guard)) not in self._made:
            self._made[key] = make()
        return self._made[key]

    def scratch(self, hint: str, shape: int | Sequence[int], dtype: str) -> Tensor:
        sizes = (shape,) if isinstance(shape, int) else tuple(shape)
        name = f"{hint}.{len(self._buffers)}"
        return self.declare(Buffer(name, dtype, sizes, Role.SCRATCH), hint)

    def constant(self, hint: str, values: Array) -> Tensor:
        """Add a constant, which goes into the Program only if a launch reads it."""
        name = f"%{hint}.{len(self._buffers)}"
        self._known[name] = spilled(values)
        return self.declare(Buffer(name, values.dtype.name, values.shape, Role.CONSTANT), hint)

    def image(
        self, hint: str, rows: int, row: int, dtype: str, values: Array | None = None
    ) -> Tensor:
        """Add an image, constant or scratch, which kernels read or write only by whole texels."""
        shape = (rows, row // TEXEL, TEXEL)
        if values is None:
            tensor = self.scratch(hint, shape, dtype)
        else:
            tensor = self.constant(hint, values.reshape(shape))
        self.declare(dataclasses.replace(self._buffers[tensor.name], storage=Storage.IMAGE))
        return dataclasses.replace(tensor, image_row=row)

    def known(self, tensor: Tensor) -> Array | None:
        """A constant's whole buffer, which can then be packed here on the host."""
        return self._known.get(tensor.name)

    def values(self, tensor: Tensor) -> Array:
        """A known tensor's own elements."""
        flat = np.ascontiguousarray(self._known[tensor.name]).reshape(-1)[tensor.offset :]
        strides = [stride * flat.itemsize for stride in tensor.strides]
        return np.lib.stride_tricks.as_strided(flat, tensor.shape, strides, writeable=False)

    def contents(self) -> dict[str, Array]:
        """The values of the constants that the launches read."""
        names = dict.fromkeys(name for launch in self._launches for name in launch.args)
        return {
            n: spilled(np.asarray(self._known[n], order="C")) for n in names if n in self._known
        }

    @contextlib.contextmanager
    def kernel(
        self, stem: str, dtype: str, operations: int, setup: bool = False
    ) -> Iterator[KernelWriter]:
        """Write and launch a kernel. By its rough `operations`, a long launch is sliced."""
        threads = self.threads if operations >= MIN_SHARED_OPERATIONS else 1
        writer = self.backend.writer(dtype, threads)
        writer.guard = setup or self.guard
        yield writer
        self.add(self.backend.printer(writer.ir(), stem, operations), setup)

    @contextlib.contextmanager
    def group_kernel(self, stem: str, dtype: str, operations: int) -> Iterator[GroupWriter]:
        """Write and launch a kernel whose work-groups cooperate, on a back end that has them."""
        writer = GroupWriter(dtype, 1)
        writer.guard = self.guard
        yield writer
        self.add(self.backend.printer(writer.ir(), stem, operations))

    def stage(self, name: str, emit: Callable[[], T]) -> T:
        """Add what is the same in every configuration, so that a search writes it only once."""
        if self._stages is None:
            return emit()
        tables: list[dict[str, Any]] = [self._buffers, self._known, self._kernels]
        if (key := (name, *self._buffers)) not in self._stages:
            before, first = [set(table) for table in tables], len(self._launches)
            result = emit()
            added = [
                {x: t[x] for x in t if x not in old} for t, old in zip(tables, before, strict=True)
            ]
            self._stages[key] = result, added, self._launches[first:]
            return result
        result, added, launches = self._stages[key]
        for table, entries in zip(tables, added, strict=True):
            table.update(entries)
        self._launches += launches
        return result

    def add(self, printed: Printed, setup: bool = False) -> None:
        self._kernels[printed.kernel.name] = printed
        self._launches.append(dataclasses.replace(printed.launch, setup=setup, label=self.label))

    @property
    def launch_count(self) -> int:
        return len(self._launches)

    def launch_again(self, count: int, rounds: Iterable[Mapping[str, str]]) -> None:
        """Repeat the last few launches for each round, which swaps some of their buffers."""
        last = self._launches[-count:]
        for others in rounds:
            for launch in last:
                args = tuple(others.get(name, name) for name in launch.args)
                self._launches.append(dataclasses.replace(launch, args=args))

    @functools.cached_property
    def objects(self) -> tuple[bytes, ...]:
        """A CPU's kernels, compiled. Ask only when all have been added."""
        makers = [x.object_file for x in self._kernels.values() if x.object_file]
        if len(makers) <= 4:
            return tuple(make() for make in makers)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return tuple(pool.map(lambda make: make(), makers))

    def program(self) -> Program:
        launches = tuple(sorted(self._launches, key=lambda launch: not launch.setup))
        used = {name for launch in launches for name in launch.args}
        buffers = (b for b in self._buffers.values() if b.name in used or b.name not in self._known)
        kernels, backend = tuple(x.kernel for x in self._kernels.values()), self.backend
        return Program(tuple(buffers), kernels, launches, backend.link(self.objects), backend.needs)

    def listing(self) -> str:
        """The kernels to read: OpenCL C; or for a CPU, the same loops in that notation."""
        texts = (f"// {name}\n{x.listing()}\n" for name, x in self._kernels.items() if x.listing)
        return "\n".join(texts) or self.program().source
