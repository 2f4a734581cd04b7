"""`program.json` and `kernels.cl`: a Program in a form that other tools can read."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from remote_tune.export.folder import MANIFEST, SOURCE, prepare_files, write_export
from remote_tune.export.ownership import UNSTAMPED, stamped, stamped_c
from remote_tune.program.program import Program
from remote_tune.spilling import pieces

FORMAT = 1  # fields may be added within a format


def manifest(program: Program, constants: Mapping[str, bytes | memoryview] = {}) -> dict[str, Any]:
    """Describe a Program. The hash covers its buffers, launches, code and built-in constants."""
    buffers = [
        {"name": b.name, "dtype": b.dtype, "shape": list(b.shape), "role": b.role.value}
        | ({"value": b.value.hex()} if b.value else {})
        | ({"storage": b.storage.value} if b.storage else {})
        | ({"sizes": list(b.sizes)} if b.sizes else {})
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
        | ({"entry": launch.entry} if program.entries else {})
        for launch in program.launches
    ]
    content = json.dumps([buffers, launches, program.source]).encode() + program.library
    digest = hashlib.sha256(content)
    for values in pieces(constants.values()):
        digest.update(values)
    optional = {
        "needs": program.needs,
        "dimensions": [dataclasses.asdict(x) for x in program.dimensions],
        "entries": [dataclasses.asdict(x) for x in program.entries],
    }
    return {
        "format": FORMAT,
        "sha256": digest.hexdigest(),
        "buffers": buffers,
        "launches": launches,
    } | {name: list(items) for name, items in optional.items() if items}


def program_files(program: Program, facts: Mapping[str, Any]) -> dict[str, bytes]:
    files = {MANIFEST: stamped(json.dumps({**facts, "stamp": UNSTAMPED}, indent=1) + "\n")}
    return files if program.library else files | {SOURCE: stamped_c(program.source)}


def prepare_program(folder: Path) -> None:
    """Raise UsageError if `write_program` could replace a file of the user's."""
    prepare_files(folder, "", (MANIFEST, SOURCE))


def write_program(program: Program, folder: Path) -> None:
    write_export(folder, "", "", program_files(program, manifest(program)))
