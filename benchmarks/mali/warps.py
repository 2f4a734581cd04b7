"""Runs a sample of a launch's warps in step, and counts the blocks and the cache lines they meet.

A value is an array of [component, warp, lane]. Argument n of the kernel lies at (n + 1) << 32.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from benchmarks.mali import nir
from benchmarks.mali.nir import WORD

LANES, LINE_BYTES, SAMPLES = 16, 64, 32
SAMPLED = slice(-2)  # the launch's first and last warps follow, only to show each buffer's ends


@dataclass
class Trace:
    """What the mean warp does."""

    groups: int
    warps_per_group: int
    blocks: Counter = field(default_factory=Counter)  # how often it runs each
    accesses: Counter = field(default_factory=Counter)  # by cache lines, and a lane's bytes
    misses: float = 0.0  # loads of lines that it has not touched before
    buffer_bytes: dict = field(default_factory=dict)  # that the whole launch moves, by argument


def trace(text, global_size, local_size, scalars):
    """`scalars` has what some arguments hold, by their numbers. Every other load gives zero."""
    return _Run(text, global_size, local_size, scalars).trace


class _Run:
    def __init__(self, text, global_size, local_size, scalars):
        body, self._named = nir.parsed(text)
        self._scalars = scalars
        self._arguments = _arguments(text, len(global_size))
        self._local, sizes = ([*x, 1, 1][:3] for x in (local_size, global_size))
        grid = [-(-size // side) for size, side in zip(sizes, self._local, strict=True)]
        self.trace = Trace(math.prod(grid), -(-math.prod(self._local) // LANES))
        self._warps = total = self.trace.groups * self.trace.warps_per_group
        drawn = np.random.default_rng(0).choice(total, min(total, SAMPLES), replace=False)
        group, warp = np.divmod(np.r_[drawn, 0, total - 1][:, None], self.trace.warps_per_group)
        item = warp * LANES + np.arange(LANES)
        group, local = _coordinates(group + 0 * item, grid), _coordinates(item, self._local)
        self._zero = np.zeros(item.shape, WORD)
        sides = np.array(self._local, WORD)[:, None, None] + self._zero
        self._ids = {
            "@load_workgroup_id": group,
            "@load_local_invocation_id": local,
            "@load_workgroup_size": sides,
            "@load_global_invocation_id": group * sides + local,
        }
        self._values, self._seen, self._spans = {}, set(), {}
        self._last_block = np.zeros(item.shape, int)
        self._run(body, item < math.prod(self._local), {})
        self.trace.buffer_bytes = {
            number - 1: min(high - low, moved)
            for number, (low, high, moved) in self._spans.items()
            if number  # local memory lies at 0
        }

    def _run(self, body, active, exits):
        """Return the lanes that reach the end. `exits` gathers those that break or continue."""
        for step in body:
            if step.op == "block":
                if not active.any():
                    break
                number, came_from, before = int(step.rest[2:-1]), self._last_block, {**self._values}
                self.trace.blocks[number] += active[SAMPLED].any(1).mean()
                self._last_block = np.where(active, number, came_from)
            elif step.op == "if":
                holds = self._operand(*step.operands[0])[0] != 0
                chosen = self._run(step.bodies[0], active & holds, exits)
                active = chosen | self._run(step.bodies[1], active & ~holds, exits)
            elif step.op == "loop":
                own = {"break": active & False}
                while active.any():
                    active = self._run(step.bodies[0], active, own) | own.pop("continue", False)
                active = own["break"]
            elif step.op in ("break", "continue"):
                exits[step.op], active = exits.get(step.op, False) | active, active & False
            elif step.is_access:
                self._access(step, active)
            if step.is_needed:
                is_phi = step.op == "phi"
                value = self._phi(step, before, came_from) if is_phi else self._value(step)
                value = value & WORD(2**step.bits - 1)
                old = self._values.get(step.name, WORD(0))
                self._values[step.name] = np.where(active, value, old)
        return active

    def _phi(self, step, before, came_from):
        sources = re.findall(r"b(\d+): %(\d+)", step.rest)
        return sum(before.get(x, self._zero[None]) * (came_from == int(n)) for n, x in sources)

    def _operand(self, name, swizzle):
        value = self._values[name]
        letters = "xyzw" if len(value) <= 4 else "abcdefghijklmnop"
        return value[[letters.index(x) for x in swizzle]] if swizzle else value

    def _value(self, step):
        if step.op in self._ids:
            return self._ids[step.op]
        operands = [self._operand(*x) for x in step.operands]
        if step.op in ("load_const", "@load_ubo"):
            numbers = np.array(self._uniform(step, operands), WORD)
            return numbers[: step.components, None, None] + self._zero
        if step.is_access:
            known = self._scalars.get((int(operands[-1].max()) >> 32) - 1, 0)
            return np.array([self._zero + WORD(known)] * step.components)
        if step.op.startswith("vec"):
            return np.concatenate(operands)
        result = nir.evaluated(step.op, operands, [self._named[x].bits for x, _ in step.operands])
        return np.array([self._zero] * step.components) if result is None else result

    def _uniform(self, step, operands):
        if step.op == "load_const":
            return [int(x, 16) for x in re.findall(r"0x\w+", step.rest)]
        buffer, offset = operands
        if buffer.any():  # Mesa's own, which is taken to hold the work-group's size
            return self._local
        start = int(offset.max())  # an idle lane holds zero
        return np.frombuffer(self._arguments, f"<u{step.bits // 8}", step.components, start)

    def _access(self, step, active):
        data = self._named[step.operands[0][0]] if "store" in step.op else step
        size, places = data.bits * data.components // 8, self._operand(*step.operands[-1])[0]
        lines = np.sort(np.where(active, places // WORD(LINE_BYTES) + WORD(1), WORD(0)))[SAMPLED]
        touched = (np.diff(lines, prepend=WORD(0)) != 0).sum(1)
        for count, warps in Counter(touched[touched > 0].tolist()).items():
            self.trace.accesses[count, size] += warps / len(touched)
        own = set(lines[np.argmax(touched > 0)].tolist())
        if "load" in step.op and not own <= self._seen:
            self.trace.misses += (touched > 0).mean()
        self._seen |= own
        first, last = int(places[active].min()), int(places[active].max())
        low, high, moved = self._spans.get(last >> 32, (math.inf, 0, 0))
        moved += touched.mean() * LINE_BYTES * self._warps
        self._spans[last >> 32] = min(low, first), max(high, last + size), moved


def _coordinates(number, sides):
    return np.array(np.unravel_index(number % math.prod(sides), sides, order="F"), WORD)


def _arguments(text, axes):
    """The bytes of the kernel's uniform buffer."""
    data = bytearray(4096)
    for name, place, at in re.findall(r"(?m)^decl_var uniform .* (\S+) \((\d+), (\d+), ", text):
        value = (int(place) + 1) << 32 if name[0] == "#" else axes if name == "work_dim" else 0
        data[int(at) : int(at) + 8] = value.to_bytes(8, "little")
    return data
