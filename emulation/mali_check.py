"""Compile exported OpenCL programs with Mesa's Mali compiler, and check their launches.

    emulation/mali-run.sh .emulation/mali G52 python3 "$PWD/emulation/mali_check.py" FOLDER...

Each folder holds kernels.cl and program.json. One JSON line is printed for each, and its
`problems` is empty when every launch fits. Nothing is executed. A crash in the compiler ends
the process, so the first folder without a line caused it.
"""

import functools
import json
import math
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pyopencl as cl

INFO = cl.kernel_work_group_info
STATISTICS = {
    "registers": r"(\d+) registers",
    "threads": r"(\d+) threads",
    "spills": r"(\d+):\d+ spills",
    "instructions": r"(\d+) inst",
    "load_store": r"([\d.]+) (?:ls|ldst)\b",
    "arithmetic": r"([\d.]+) (?:arith|fma)\b",
}


@functools.cache
def compile_kernel(context, source):
    """Mesa prints a kernel's statistics to standard error."""
    with tempfile.TemporaryFile("w+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            (kernel,) = cl.Program(context, source).build().all_kernels()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        printed = log.read()
    facts = {
        name: max(map(float, re.findall(pattern, printed)), default=None)
        for name, pattern in STATISTICS.items()
    }
    for name, query in (("limit", INFO.WORK_GROUP_SIZE), ("local_bytes", INFO.LOCAL_MEM_SIZE)):
        facts[name] = kernel.get_work_group_info(query, context.devices[0])
    return kernel.function_name, facts


def problems(device, facts, launch):
    name, local = launch["kernel"], launch["local"]
    limit = min(facts["limit"], device.max_work_group_size)
    if math.prod(local) > limit:
        yield f"{name}: work-group {local} is above the kernel's limit of {limit}"
    if any(size % side for size, side in zip(launch["global"], local, strict=True)):
        yield f"{name}: {local} does not divide {launch['global']}"
    if facts["local_bytes"] > device.local_mem_size:
        yield f"{name}: too much local memory"


def check(context, folder):
    sources = re.findall(r"(?ms)\S.*?^}$", (folder / "kernels.cl").read_text())
    try:
        kernels = dict(compile_kernel(context, source) for source in sources)
    except cl.Error as error:
        return {"problems": [str(error)[:500]], "kernels": {}}
    launches = json.loads((folder / "program.json").read_text())["launches"]
    found = [p for x in launches for p in problems(context.devices[0], kernels[x["kernel"]], x)]
    return {"problems": found, "kernels": kernels}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"  # a cached kernel prints no statistics
    mali = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    for path in sys.argv[1:]:
        print(json.dumps({"program": path, **check(mali, Path(path))}), flush=True)
    os._exit(0)  # the shim does not survive a normal shutdown
