"""Collects buffers and kernels into a Program. TVM is loaded only once a kernel needs it."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from remote_tune.compiler import toolchain
from remote_tune.compiler.tensor import Tensor
from remote_tune.protocol.devices import Device
from remote_tune.protocol.mali import SAFE_GROUP
from remote_tune.protocol.program import Buffer, Kernel, Launch, Program, Role

if TYPE_CHECKING:
    from remote_tune.compiler.kernel import KernelWriter

CACHED_KERNELS = 256

# Candidates share their padding and packing kernels, and many differ only in work-group size.
_compiled: OrderedDict[tuple[object, ...], Any] = OrderedDict()


def _cached(key: tuple[object, ...], build: Callable[[], Any]) -> Any:
    _compiled[key] = value = _compiled.pop(key, None) or build()
    if len(_compiled) > CACHED_KERNELS:
        _compiled.popitem(last=False)
    return value


def plain_group(extents: Sequence[int]) -> tuple[int, ...]:
    """A work-group that fits any kernel, and wastes few work-items."""
    sides: list[int] = []
    for extent in extents:
        room = SAFE_GROUP // math.prod(sides)
        sides.append(max(n for n in range(1, room + 1) if -extent % n <= extent // 16))
    return tuple(sides)


class ProgramBuilder:
    def __init__(self, device: Device, threads: int) -> None:
        self.device, self.threads = device, threads
        self.label = ""  # given to the launches that follow
        self.objects: dict[str, bytes] = {}
        self._functions: dict[str, Any] = {}
        self._buffers: dict[str, Buffer] = {}
        self._kernels: dict[str, Kernel] = {}
        self._launches: list[Launch] = []

    def declare(self, buffer: Buffer, hint: str = "") -> Tensor:
        """The hint names it in source code. Nothing else of a name ever goes there."""
        self._buffers[buffer.name] = buffer
        return Tensor(buffer.name, hint or "data", buffer.dtype, buffer.size)

    def scratch(self, hint: str, size: int, dtype: str) -> Tensor:
        name = f"{hint}.{len(self._buffers)}"
        return self.declare(Buffer(name, dtype, (size,), Role.SCRATCH), hint)

    @contextlib.contextmanager
    def kernel(
        self, stem: str, dtype: str, operations: int, setup: bool = False
    ) -> Iterator["KernelWriter"]:
        from remote_tune.compiler.kernel import KernelWriter

        writer = KernelWriter(self.device, dtype, self.threads)
        yield writer
        function = writer.function()
        self._add(function, stem, writer.parameters, False, operations, setup, writer.group)

    def function(
        self,
        function: Any,
        tensors: Sequence[Tensor],
        stem: str = "main",
        operations: int = 0,
        group: Sequence[int] | None = None,
    ) -> None:
        """A PrimFunc from a TVM schedule, with one tensor for each of its parameters."""
        self._add(function, stem, tensors, True, operations, False, group)

    def launch(self, kernel: Kernel, launch: Launch) -> None:
        self._kernels[kernel.name] = kernel
        self._launches.append(launch)

    def program(self) -> Program:
        library = b""
        if self.device.cpu:
            library = toolchain.link(self.device.cpu.arch, list(self.objects.values()))
        launches = sorted(self._launches, key=lambda launch: not launch.setup)
        buffers, kernels = tuple(self._buffers.values()), tuple(self._kernels.values())
        return Program(buffers, kernels, tuple(launches), library)

    def listing(self) -> str:
        """The kernels to read: OpenCL C, or for a CPU the TVMScript that LLVM was given."""
        scripts = (f"# {name}\n{function.script()}\n" for name, function in self._functions.items())
        return "\n".join(scripts) or self.program().source

    def _add(
        self,
        function: Any,
        stem: str,
        tensors: Sequence[Tensor],
        scheduled: bool,
        operations: int,
        setup: bool,
        group: Sequence[int] | None,
    ) -> None:
        import tvm_ffi

        from remote_tune.compiler import lowering
        from remote_tune.compiler.targets import target_for

        target, names = target_for(self.device), [tensor.name for tensor in tensors]
        content = tvm_ffi.structural_hash(function) % 2**64
        key = (self.device, stem, content, *(tensor.hint for tensor in tensors))
        if self.device.cpu:
            name = f"{stem}_{content:016x}"
            self._functions[name] = function
            self.objects[name] = _cached(
                key, lambda: lowering.cpu_object(function, name, target, scheduled)
            )
            self.launch(Kernel(name), Launch(name, tuple(names), setup=setup, label=self.label))
            return
        lowered = _cached(key, lambda: lowering.opencl_function(function, stem, target, scheduled))
        names += [self.scratch("temporary", size, dtype).name for dtype, size in lowered.scratch]
        for call in lowered.calls:
            flexible = call.local is None
            local = call.local or tuple(group or plain_group(call.groups))
            size = tuple(
                count + -count % side if flexible else count * side
                for count, side in zip(call.groups, local, strict=True)
            )
            args = tuple(names[position] for position in call.args)
            sliceable = operations if flexible else 0
            self.launch(
                call.kernel,
                Launch(call.kernel.name, args, size, local, setup, flexible, sliceable, self.label),
            )
