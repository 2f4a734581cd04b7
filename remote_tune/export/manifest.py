"""`program.json` and `kernels.cl`: a Program in a form that other tools can read."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from remote_tune.protocol.program import Program

FORMAT = 1  # fields may be added within a format


def manifest(program: Program, constants: Mapping[str, bytes] = {}) -> dict[str, Any]:
    buffers = [
        {"name": b.name, "dtype": b.dtype, "shape": list(b.shape), "role": b.role.value}
        | ({"value": b.value.hex()} if b.value else {})
        for b in program.buffers
    ]
    launches = [
        {
            "kernel": launch.kernel,
            "args": list(launch.args),
            "global": list(launch.global_size),
            "local": list(launch.local_size),
            "setup": launch.setup,
            "flexible": launch.flexible,
        }
        for launch in program.launches
    ]
    content = json.dumps([buffers, launches, program.source]).encode() + program.library
    digest = hashlib.sha256(b"".join([content, *constants.values()])).hexdigest()
    return {"format": FORMAT, "sha256": digest, "buffers": buffers, "launches": launches}


def write_program(program: Program, folder: Path, constants: Mapping[str, bytes] = {}) -> str:
    """Returns the hash, which covers the buffers, launches, code and built-in constants."""
    facts = manifest(program, constants)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "program.json").write_text(json.dumps(facts, indent=1) + "\n", "utf-8")
    if not program.library:
        (folder / "kernels.cl").write_text(program.source, "utf-8")
    return facts["sha256"]
