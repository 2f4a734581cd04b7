"""A whole model as one Program."""

import dataclasses
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.models.files import one_line
from remote_tune.models.graph import GenericLayer, Model, TunedLayer
from remote_tune.protocol.errors import Error
from remote_tune.protocol.program import Buffer, Program, Role
from remote_tune.schedules import generic
from remote_tune.schedules.candidates import Candidate, limits_for
from remote_tune.schedules.limits import Limits, Target
from remote_tune.tuning.selection import check_fit
from remote_tune.workloads.base import Workload

Choose = Callable[[Workload], tuple[Candidate, bool]]


@dataclass(frozen=True)
class Assembly:
    program: Program  # each launch is labelled with its layer's number
    objects: tuple[bytes, ...]  # for a CPU, before linking
    schedules: tuple[str, ...]  # for each layer: tuned, default or generic


def assemble(model: Model, target: Target, choose: Choose) -> Assembly:
    for workload in model.workloads:
        check_fit(workload, target)
    builder = ProgramBuilder(target.device, target.threads)
    tensors: dict[str, Tensor] = {}
    ends = [*model.inputs.values(), *model.outputs.values()]
    for value, buffer in zip(ends, model.tensors, strict=True):
        tensors[value.name] = builder.declare(buffer)
    for value in model.values():
        if value.name not in tensors:
            role = Role.SCRATCH if value.data is None else Role.CONSTANT
            tensors[value.name] = builder.declare(value.buffer(role))

    chosen = {workload: choose(workload) for workload in dict.fromkeys(model.workloads)}
    schedules, problems = [], {}
    for number, layer in enumerate(model.layers):
        builder.label = str(number)
        if isinstance(layer, TunedLayer):
            candidate, tuned = chosen[layer.workload]
            own = {
                n: dataclasses.replace(tensors[v.name], hint=n) for n, v in layer.tensors.items()
            }
            limits = limits_for(layer.workload, target)
            candidate.template.emit(builder, layer.workload, limits, candidate.config, own)
            schedules.append("tuned" if tuned else "default")
            continue
        try:
            _add_generic(builder, layer, target, [tensors[value.name] for value in layer.values])
        except (RuntimeError, ValueError) as error:
            problems[layer.operator] = one_line(error)
        schedules.append("generic")
    if problems:
        listed = "; ".join(f"{name} ({why})" for name, why in problems.items())
        raise Error(
            f"{model} has operators that are not supported on {target.device.kind}: {listed}"
        )
    program = share_buffers(builder.program())
    return Assembly(program, builder.objects, tuple(schedules))


def _add_generic(
    builder: ProgramBuilder, layer: GenericLayer, target: Target, tensors: list[Tensor]
) -> None:
    function = generic.schedule(layer.function, Limits.of(target, "float32"))
    stem = "op_" + re.sub(r"\W", "_", layer.operator, flags=re.ASCII)
    builder.function(function, tensors, stem, 16 * max(tensor.size for tensor in tensors))


def share_buffers(program: Program) -> Program:
    """Let scratch buffers that are never needed at the same time use the same memory."""
    scratch = {buffer.name: buffer for buffer in program.buffers if buffer.role is Role.SCRATCH}
    uses: dict[str, list[int]] = {}
    for position, launch in enumerate(program.launches):
        for name in scratch.keys() & launch.args:
            uses.setdefault(name, []).append(position)

    slots: list[Buffer] = []
    busy_until: list[float] = []
    homes: dict[str, str] = {}
    for name in sorted(uses, key=lambda name: (uses[name][0], name)):
        buffer, (first, last) = scratch[name], (uses[name][0], uses[name][-1])
        # What setup leaves for the other launches must last through every run.
        lasting = program.launches[first].setup and not program.launches[last].setup
        free = [n for n, s in enumerate(slots) if busy_until[n] < first and s.dtype == buffer.dtype]
        if lasting or not free:
            slots.append(Buffer(f"%shared{len(slots)}", buffer.dtype, (0,), Role.SCRATCH))
            busy_until.append(0)
            free = [len(slots) - 1]
        slot = min(
            free, key=lambda n: (slots[n].size < buffer.size, abs(slots[n].size - buffer.size))
        )
        slots[slot] = dataclasses.replace(slots[slot], shape=(max(slots[slot].size, buffer.size),))
        busy_until[slot], homes[name] = math.inf if lasting else last, slots[slot].name

    launches = tuple(
        dataclasses.replace(launch, args=tuple(homes.get(name, name) for name in launch.args))
        for launch in program.launches
    )
    kept = (buffer for buffer in program.buffers if buffer.role is not Role.SCRATCH)
    return dataclasses.replace(program, buffers=(*kept, *slots), launches=launches)
