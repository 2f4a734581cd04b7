"""Compiling C and linking for any board, with the `ziglang` package."""

import functools
import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from remote_tune.protocol.errors import Error
from remote_tune.protocol.folders import cache_folder

C_FOLDER = Path(__file__).parent / "c"
ZIG = Path(ziglang.__file__).parent / "zig"

# glibc 2.27 is Ubuntu 18.04's, the oldest system that these boards still ship with.
C_TARGETS = {
    "aarch64": ("-target", "aarch64-linux-gnu.2.27"),
    "armv7": ("-target", "arm-linux-gnueabihf.2.27", "-mcpu=generic+v7a+vfp3d16"),
    "x86_64": ("-target", "x86_64-linux-gnu.2.27"),
}
C_FLAGS = ("-std=c11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-Wall", "-Werror")


def zig(*arguments: str, folder: Path) -> None:
    cache = str(cache_folder() / "zig")
    variables = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": ".zig"}
    done = subprocess.run([ZIG, *arguments], cwd=folder, env=variables, capture_output=True)
    if done.returncode:
        raise Error(f"zig {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")


@functools.cache
def c_object(arch: str, source: str) -> bytes:
    """One of our own C files, compiled."""
    flags = (*C_TARGETS[arch], *C_FLAGS)
    sources = b"".join(path.read_bytes() for path in sorted(C_FOLDER.iterdir()))
    path = (
        cache_folder() / f"{source}-{hashlib.sha256(sources + repr(flags).encode()).hexdigest()}.o"
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as name:
            zig("cc", *flags, "-c", str(C_FOLDER / source), "-o", "o.o", folder=Path(name))
            (Path(name) / "o.o").replace(path)
    return path.read_bytes()


def write_objects(objects: Sequence[bytes], folder: Path) -> list[str]:
    names = [f"{index}.o" for index in range(len(objects))]
    for name, content in zip(names, objects, strict=True):
        (folder / name).write_bytes(content)
    return names


def link(arch: str, objects: Sequence[bytes]) -> bytes:
    """A shared object for a server's worker, whose process supplies libc."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = write_objects([c_object(arch, "runtime.c"), *objects], folder)
        options = ("-shared", "-Bsymbolic", "--strip-debug", "--threads=1", "-z", "noexecstack")
        zig("ld.lld", *options, *inputs, "-o", "kernels.so", folder=folder)
        return (folder / "kernels.so").read_bytes()
