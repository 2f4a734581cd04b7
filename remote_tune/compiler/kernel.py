"""Writes one kernel as TIR, in Python's own control flow.

Schedules are written already tiled, vectorised and unrolled, so TVM's lowering has almost
nothing left to do. A `for` over one of the generators here runs its body once and emits a
loop; a `for` over a plain range emits the body again for each value.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from remote_tune.compiler.tensor import Expr, Tensor, pieces
from remote_tune.protocol.devices import Device

C_TYPES = {"float16": "half", "float32": "float", "float64": "double"}
TASKS_A_THREAD = 16
MAX_STACK_ITEMS = 64


@dataclass(frozen=True)
class Register:
    """A variable that can be assigned to."""

    buffer: Any
    slot: int

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self.buffer, [self.slot])


class KernelWriter:
    def __init__(self, device: Device, dtype: str, threads: int) -> None:
        self.on_cpu = device.cpu is not None
        self.arch = device.cpu.arch if device.cpu else ""
        # Few CPUs can compute in half precision, and none of ours faster than it converts.
        self.dtype = "float32" if self.on_cpu and dtype == "float16" else dtype
        self.parameters: list[Tensor] = []
        self.group: tuple[int, ...] | None = None
        self._threads = threads
        self._buffers: dict[Tensor, Any] = {}
        self._blocks: list[list[Any]] = [[]]
        self._names = 0

    def function(self) -> Any:
        parameters = [self._buffers[tensor] for tensor in self.parameters]
        return tirx.PrimFunc(parameters, self._close()).with_attr("tirx.noalias", True)

    # Control flow

    def grid(self, *extents: int, group: Sequence[int] | None = None) -> Iterator[list[Expr]]:
        """The kernel's parallel index space, fastest axis first: work-items, or threads' tasks."""
        if self.on_cpu:
            yield from self._cpu_grid(extents)
            return
        self.group = tuple(group) if group else None
        indices = [tirx.Var(name, "int32") for name in "xyz"[: len(extents)]]
        self._blocks.append([])
        yield [self.let(i) if n > 1 else 0 for i, n in zip(indices, extents, strict=True)]
        body = self._close()
        for index, extent, name in zip(indices, extents, "xyz", strict=False):
            axis = tirx.IterVar((0, extent), index, tirx.IterVar.ThreadIndex, f"blockIdx.{name}")
            body = tirx.AttrStmt(axis, "thread_extent", extent, body)
        self._blocks[-1].append(body)

    def range(self, extent: Expr, parallel: bool = False) -> Iterator[Expr]:
        if isinstance(extent, int) and extent <= 1:
            yield from range(extent)
            return
        index = tirx.Var(self._name("i"), "int32")
        self._blocks.append([])
        yield index
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        loop = tirx.For(index, 0, extent, kind, self._close())
        self._blocks[-1].append(loop)

    def cases(self, condition: Expr) -> Iterator[bool]:
        """Yields True and then False, for the two branches; or only the one known to hold."""
        if isinstance(condition, bool):
            yield condition
            return
        branches = []
        for holds in (True, False):
            self._blocks.append([])
            yield holds
            branches.append(self._close())
        self._blocks[-1].append(tirx.IfThenElse(condition, *branches))

    @contextlib.contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        body = self._close()
        if condition is not False:
            guarded = body if condition is True else tirx.IfThenElse(condition, body, None)
            self._blocks[-1].append(guarded)

    # Values

    def let(self, value: Expr) -> Expr:
        if isinstance(value, int):
            return value
        variable = tirx.Var(self._name("v"), value.ty)
        self._blocks[-1].append(tirx.Bind(variable, value))
        return variable

    def registers(self, count: int, lanes: int) -> list[Register]:
        buffer = self._allocate("sum", count, self._type(lanes))
        return [Register(buffer, slot) for slot in range(count)]

    def assign(self, register: Register, value: Expr) -> None:
        self._blocks[-1].append(tirx.BufferStore(register.buffer, value, [register.slot]))

    def private(self, hint: str, size: int) -> Tensor:
        """Memory for this task alone."""
        tensor = Tensor(self._name(hint), hint, self.dtype, size)
        self._buffers[tensor] = self._allocate(hint, size, self.dtype)
        return tensor

    def constant(self, value: float, lanes: int = 1) -> Expr:
        return self.splat(tirx.const(value, self.dtype), lanes)

    def splat(self, value: Expr, lanes: int) -> Expr:
        return value if lanes == 1 else tirx.Broadcast(value, lanes)

    def lanes(self, value: Expr) -> int:
        return int(value.ty.dtype.lanes)

    def shuffle(self, vectors: Sequence[Expr], picks: Sequence[int]) -> Expr:
        """Lanes picked from the vectors, which are counted end to end."""
        if len(vectors) == 1 and list(picks) == list(range(self.lanes(vectors[0]))):
            return vectors[0]
        sources = [(v, lane) for v in vectors for lane in range(self.lanes(v))]
        if self.on_cpu and len(picks) > 1:
            return tirx.Shuffle(list(vectors), list(picks))
        scalars = [
            tirx.Shuffle([vector], [lane]) if self.lanes(vector) > 1 else vector
            for vector, lane in (sources[pick] for pick in picks)
        ]
        if len(scalars) == 1:
            return scalars[0]
        # TVM prints a wider shuffle in CUDA's syntax, so this spells a vector literal as a call.
        literal = f"({C_TYPES[self.dtype]}{len(scalars)})"
        return tirx.call_pure_extern(self._type(len(scalars)), literal, *scalars)

    def select(self, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
        if isinstance(condition, bool):
            return chosen if condition else otherwise
        choose = tirx.Select if self.on_cpu else tirx.if_then_else
        return self.let(choose(condition, chosen, otherwise))

    def all(self, *conditions: Expr) -> Expr:
        open_ = [condition for condition in conditions if not isinstance(condition, bool)]
        if any(condition is False for condition in conditions):
            return False
        return tirx.all(*open_) if open_ else True

    def min(self, a: Expr, b: Expr) -> Expr:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.min(a, b)

    def max(self, a: Expr, b: Expr) -> Expr:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else tirx.max(a, b)

    def unravel(self, index: Expr, extents: Sequence[int]) -> list[Expr]:
        """The digits of a number that is not negative, slowest axis first."""
        digits: list[Expr] = []
        for position in reversed(range(len(extents))):
            extent = extents[position]
            if extent == 1 or math.prod(extents[:position]) == 1:
                digit, index = (0, index) if extent == 1 else (index, 0)
            else:
                known = isinstance(index, int)
                rest = index // extent if known else self.let(tirx.truncdiv(index, extent))
                digit, index = self.let(index - rest * extent), rest
            digits.insert(0, digit)
        return digits

    # Memory

    def load(self, tensor: Tensor, index: Expr, lanes: int = 1, aligned: bool = False) -> Expr:
        """Consecutive elements. `aligned` promises that the index is a multiple of `lanes`."""
        buffer = self._buffer(tensor)
        if lanes == 1:
            value = tirx.BufferLoad(buffer, [index])
        elif self.on_cpu:
            value = tirx.BufferLoad(buffer, [tirx.Ramp(index, 1, lanes)])
        else:
            # TVM reads lane by lane unless it can prove alignment, and then uses vloadN, which
            # Mesa's Mali compiler turns into more instructions than a cast.
            vector, address = self._type(lanes), self._address(tensor, index)
            if aligned:
                cast = f"*(__global const {C_TYPES[tensor.dtype]}{lanes}*)"
                value = tirx.call_extern(vector, cast, address)
            elif self.dtype == "float16":
                value = tirx.call_extern(vector, "LOAD_HALVES", lanes, address)
            else:
                value = tirx.call_extern(vector, f"vload{lanes}", 0, address)
        return self.let(value if tensor.dtype == self.dtype else value.astype(self._type(lanes)))

    def gather(self, tensor: Tensor, index: Expr, lanes: int, valid: int, stride: int = 1) -> Expr:
        """`valid` elements, `stride` apart, then zeros."""
        if stride == 1 and valid >= lanes:
            return self.load(tensor, index, lanes)
        runs = pieces(valid, lanes) if stride == 1 else [(i, 1) for i in range(min(valid, lanes))]
        parts = [self.load(tensor, index + start * stride, size) for start, size in runs]
        parts += [self.constant(0)] * (lanes - valid)
        return self.let(self.shuffle(parts, range(lanes)))

    def store(self, tensor: Tensor, index: Expr, value: Expr) -> None:
        lanes = self.lanes(value)
        if tensor.dtype != self.dtype:
            value = value.astype(tensor.dtype if lanes == 1 else f"{tensor.dtype}x{lanes}")
        elif lanes > 1 and self.dtype == "float16":
            address = self._address(tensor, index)
            call = tirx.call_extern("int32", "STORE_HALVES", lanes, value, address)
            self._blocks[-1].append(tirx.Evaluate(call))
            return
        where = index if lanes == 1 else tirx.Ramp(index, 1, lanes)
        self._blocks[-1].append(tirx.BufferStore(self._buffer(tensor), value, [where]))

    def _address(self, tensor: Tensor, index: Expr) -> Expr:
        return tirx.address_of(tirx.BufferLoad(self._buffer(tensor), [index]))

    def _cpu_grid(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        split = len(extents)
        while self._threads > 1 and split and math.prod(extents[split:]) < self._enough_tasks:
            split -= 1
        shared = extents[split:][::-1]
        for task in self.range(math.prod(shared), parallel=True):
            outer = self.unravel(task, shared)
            for inner in self._nest(extents[:split][::-1]):
                yield [*outer, *inner][::-1]

    @property
    def _enough_tasks(self) -> int:
        return TASKS_A_THREAD * self._threads

    def _nest(self, extents: Sequence[int]) -> Iterator[list[Expr]]:
        if not extents:
            yield []
            return
        for index in self.range(extents[0]):
            for rest in self._nest(extents[1:]):
                yield [index, *rest]

    def _buffer(self, tensor: Tensor) -> Any:
        if tensor not in self._buffers:
            buffer = tirx.decl_buffer((tensor.size,), tensor.dtype, tensor.hint, layout=None)
            self._buffers[tensor] = buffer
            self.parameters.append(tensor)
        return self._buffers[tensor]

    def _allocate(self, hint: str, size: int, dtype: str) -> Any:
        buffer = tirx.decl_buffer((size,), dtype, self._name(hint), scope="local", layout=None)
        # Without this mark, TVM takes even one register's worth from the runtime's workspace.
        marks = {"disable_lower_builtin": tirx.const(True)} if size <= MAX_STACK_ITEMS else {}
        self._blocks[-1].append(tirx.AllocBuffer(buffer, annotations=marks))
        return buffer

    def _type(self, lanes: int) -> str:
        return self.dtype if lanes == 1 else f"{self.dtype}x{lanes}"

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names}"

    def _close(self) -> Any:
        statements = self._blocks.pop() or [tirx.Evaluate(0)]
        return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]
