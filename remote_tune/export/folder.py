"""Which files of a folder are an export's, when several exports share the folder."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from remote_tune.files import Content, write_together

SOURCE = "kernels.cl"
# Where a folder's plain names say whose they are. Release 0.1.0 wrote only the second.
SIGNATURES = {"program.json": rb'(?m)^ "name": "(\w+)"', "example.c": rb'#include "(\w+)\.h"'}


def prefix_for(folder: Path, name: str) -> str:
    """The first export in a folder has the plain names, and each later one has its own."""
    if (folder / f"{name}-program.json").exists():
        return f"{name}-"
    for file, pattern in SIGNATURES.items():
        with contextlib.suppress(OSError):
            if found := re.search(pattern, (folder / file).read_bytes()):
                owner = found[1].decode()
                return f"{name}-" if owner != name and (folder / f"lib{owner}.so").exists() else ""
    return ""


def write_export(folder: Path, prefix: str, files: Mapping[str, Content]) -> None:
    """All of them or none. A program that has the old library loaded keeps it."""
    write_together({folder / file: content for file, content in files.items()})
    if prefix + SOURCE not in files:
        with contextlib.suppress(OSError):  # left by an earlier export for OpenCL
            (folder / (prefix + SOURCE)).unlink()
