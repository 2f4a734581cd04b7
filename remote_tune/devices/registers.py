"""An estimate of the registers that an OpenCL kernel needs, from its variables' lifetimes."""

import itertools
import math
import re
from collections import Counter

from remote_tune.devices.device import Device
from remote_tune.devices.mali import SAFE_GROUP, mali_of

BYTES = {"char": 1, "short": 2, "half": 2, "int": 4, "float": 4, "long": 8, "double": 8}
POINTER_BYTES = 8
COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")
DECLARATION = re.compile(
    rf"(?<!local )\bu?({'|'.join(BYTES)})(\d*)\b *(\*?) *(\w+)((?: *\[\d+\])*) *[=;,]"
)


def _loops(code: str) -> list[tuple[int, int]]:
    """Where each loop with braces begins and ends."""
    heads = {x.end() - 1: x.start() for x in re.finditer(r"\b(?:for|while|do)\b[^{}\n]*\s*{", code)}
    opened, found = [], []
    for brace in re.finditer("[{}]", code):
        if brace[0] == "{":
            opened.append(brace.start())
        elif opened and (start := opened.pop()) in heads:
            found.append((heads[start], brace.start()))
    return found


def live_words(source: str) -> int:
    """The most 32-bit words that its variables hold at one time. Parameters need no registers."""
    code = COMMENT.sub("", source).partition("{")[2]
    last = {word[0]: word.start() for word in re.finditer(r"\w+", code)}
    loops, changes = _loops(code), Counter[int]()
    for found in DECLARATION.finditer(code):
        kind, lanes, star, name, extents = found.groups()
        size = POINTER_BYTES if star else BYTES[kind] * int(lanes or 1)
        words = -(-size * math.prod(map(int, re.findall(r"\d+", extents))) // 4)
        # What a loop reads from outside it must last through every turn.
        ends = [end for start, end in loops if found.start() < start <= last[name] <= end]
        changes[found.end()] += words
        changes[max([last[name], found.end(), *ends])] -= words
    return max(itertools.accumulate(changes[at] for at in sorted(changes)), default=0)


def kernel_limit(device: Device, source: str) -> int:
    """A model of the largest work-group that a device's driver allows a kernel."""
    assert device.opencl
    limit, mali = device.opencl.max_group, mali_of(device)
    if fixed := re.search(r"reqd_work_group_size\((\d+), *(\d+), *(\d+)\)", source):
        own = math.prod(map(int, fixed.groups()))
        if mali and mali.wants_fixed_group and own <= SAFE_GROUP:
            return own
    return mali.kernel_limit(live_words(source), limit) if mali else limit
