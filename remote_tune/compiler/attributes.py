"""Reading `reqd_work_group_size` from OpenCL C, with the preprocessor in `ziglang`."""

import functools
import itertools
import re
import subprocess

from remote_tune.errors import UsageError
from remote_tune.runtime.toolchain import ZIG

ATTRIBUTE = "reqd_work_group_size"
LIMIT_S = 20


@functools.lru_cache(16)
def required_group(source: str, kernel: str, parameters: tuple[str, ...]) -> list[str]:
    """The kernel's three sides, as Python expressions on the parameters; or none."""
    if ATTRIBUTE not in source:
        return []
    # A macro that is defined as itself stays a name, and still satisfies #ifdef.
    macros = [f"-D{name}={name}" for name in parameters]
    try:
        expanded = subprocess.run(
            [ZIG, "clang", "-E", "-P", "-undef", "-ferror-limit=0", *macros, "-x", "c", "-"],
            input=re.sub(r"(?m)^\s*#\s*include\b.*", "", source),
            capture_output=True,
            encoding="utf-8",
            timeout=LIMIT_S,
        ).stdout
    except subprocess.TimeoutExpired:
        raise UsageError(f"the macros of {kernel} take over {LIMIT_S} s to expand") from None
    for declaration in re.split(r"[;{}]", expanded):
        found = re.search(rf"(?s){ATTRIBUTE}(?:__)?\s*(\(.*)", declaration)
        if found and re.search(rf"\b{kernel}\s*\(", declaration):
            depths = itertools.accumulate((c == "(") - (c == ")") for c in found[1])
            inside = found[1][1 : next((n for n, depth in enumerate(depths) if not depth), None)]
            return re.sub(r"\b(\d+)[uUlL]+\b", r"\1", inside).replace("/", "//").split(",")
    return []
