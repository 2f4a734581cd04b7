"""The memory plan of a Program."""

import dataclasses
import math

from remote_tune.program.program import Buffer, Program, Role, Storage


def _suits(slot: Buffer, buffer: Buffer) -> bool:
    """Plain memory can grow, but an image's rows are part of its kernels."""
    is_alike = (slot.dtype, slot.storage) == (buffer.dtype, buffer.storage)
    return is_alike and (buffer.storage is Storage.PLAIN or slot.shape == buffer.shape)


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
        free = [n for n, s in enumerate(slots) if busy_until[n] < first and _suits(s, buffer)]
        if lasting or not free:
            slots.append(dataclasses.replace(buffer, name=f"%shared{len(slots)}"))
            busy_until.append(0)
            free = [len(slots) - 1]
        slot = min(
            free, key=lambda n: (slots[n].size < buffer.size, abs(slots[n].size - buffer.size))
        )
        if buffer.storage is Storage.PLAIN:
            size = max(slots[slot].size, buffer.size)
            slots[slot] = dataclasses.replace(slots[slot], shape=(size,))
        busy_until[slot], homes[name] = math.inf if lasting else last, slots[slot].name

    launches = tuple(
        dataclasses.replace(launch, args=tuple(homes.get(name, name) for name in launch.args))
        for launch in program.launches
    )
    kept = (buffer for buffer in program.buffers if buffer.role is not Role.SCRATCH)
    return dataclasses.replace(program, buffers=(*kept, *slots), launches=launches)
