"""A model's entry points, each compiled alone, as one Program that stores each weight once."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from remote_tune.expressions.arrays import Array
from remote_tune.lowering.compiling import Compiled
from remote_tune.program.memory import share_buffers
from remote_tune.program.program import Buffer, Entry, Launch, Layout, Role
from remote_tune.schedules.limits import Target
from remote_tune.spilling import pieces


def joined(entries: Sequence[Compiled], target: Target) -> Compiled:
    """Join entry points, of which the first is the largest."""
    whole, *smaller = entries
    if not smaller:
        return whole
    buffers = {
        x.name: x for x in whole.program.buffers if x.role not in (Role.CONSTANT, Role.SCRATCH)
    }
    constants: dict[str, Array] = {}
    launches: list[Launch] = []
    for number, entry in enumerate(entries):
        names = {x.name: _joint_name(x, number, entry) for x in entry.program.buffers}
        for buffer in entry.program.buffers:
            buffers.setdefault(names[buffer.name], replace(buffer, name=names[buffer.name]))
        constants |= {names[name]: values for name, values in entry.constants.items()}
        for launch in entry.program.launches:
            launches.append(
                replace(launch, args=tuple(map(names.__getitem__, launch.args)), entry=number)
            )
    objects = tuple(dict.fromkeys(x for entry in entries for x in entry.objects))
    program = replace(
        whole.program,
        buffers=tuple(buffers.values()),
        kernels=tuple(dict.fromkeys(x for entry in entries for x in entry.program.kernels)),
        launches=tuple(sorted(launches, key=lambda launch: not launch.setup)),
        library=target.backend.link(objects),
        entries=tuple(map(_entry, smaller)),
    )
    schedules = tuple(x for entry in entries for x in entry.schedules)
    notes = tuple(dict.fromkeys(x for entry in entries for x in entry.notes))
    return Compiled(share_buffers(program), objects, constants, whole.layers, schedules, notes)


def _joint_name(buffer: Buffer, number: int, entry: Compiled) -> str:
    if buffer.role is Role.SCRATCH:
        return f"{buffer.name}.{number}"
    if buffer.role is not Role.CONSTANT:
        return buffer.name
    digest = hashlib.sha256(repr((buffer.dtype, buffer.shape, buffer.storage)).encode())
    for piece in pieces([entry.constants[buffer.name].reshape(-1).view("u1").data]):
        digest.update(piece)
    return f"%{digest.hexdigest()[:32]}"


def _entry(entry: Compiled) -> Entry:
    layouts = (Layout(x.name, x.shape) for x in entry.program.buffers if x.sizes)
    return Entry(tuple(x.high for x in entry.program.dimensions), tuple(layouts))
