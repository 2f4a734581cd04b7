"""`rpc_server` as one file, for a board with no pip."""

import io
import zipfile
from pathlib import Path

from remote_tune.files import write_whole

PACKAGE = Path(__file__).parents[1]
PATTERNS = (
    "[!_]*.py",
    "devices/*.py",
    "program/*.py",
    "protocol/*.py",
    "server/**/*.py",
    "server/shells/*.sh",
    "boards/*.toml",
)


def pack_server(path: Path) -> None:
    files = {
        f"remote_tune/{file.relative_to(PACKAGE).as_posix()}": file.read_bytes()
        for pattern in PATTERNS
        for file in PACKAGE.glob(pattern)
    }
    files["remote_tune/__init__.py"] = b""
    files["__main__.py"] = files["remote_tune/server/__main__.py"]
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as packed:
        for name, content in sorted(files.items()):
            packed.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    write_whole(path, b"#!/usr/bin/env python3\n" + archive.getvalue(), 0o777)
