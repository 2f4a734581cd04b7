"""Compiling C and linking for any board, with the `ziglang` package."""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from remote_tune.cache import remembered
from remote_tune.errors import Error
from remote_tune.folders import cache_folder

C_FOLDER = Path(__file__).parent / "c"
ZIG = Path(ziglang.__file__).parent / "zig"

# glibc 2.27 is Ubuntu 18.04's, the oldest system that these boards still ship with.
C_TARGETS = {
    "aarch64": ("-target", "aarch64-linux-gnu.2.27"),
    "armv7": ("-target", "arm-linux-gnueabihf.2.27", "-mcpu=generic+v7a+vfp3d16"),
    "x86_64": ("-target", "x86_64-linux-gnu.2.27"),
}
C_FLAGS = ("-std=c11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-Wall", "-Werror")
# What LLVM calls where a core has no instruction: 64-bit division on armv7, say.
HELPER = re.compile(
    rb"__(?:aeabi_(?!unwind)|gnu_[fh]2|(?:extend|trunc|fix|float|u?div|u?mod)\w+[ifd]\d?\0)"
)


def zig(*arguments: str, folder: Path) -> None:
    cache = cache_folder() / "zig"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError:
        cache = folder / ".zig"
    variables = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(cache), "ZIG_LOCAL_CACHE_DIR": ".zig"}
    done = subprocess.run([ZIG, *arguments], cwd=folder, env=variables, capture_output=True)
    if done.returncode:
        raise Error(f"zig {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")


def _made(arguments: Sequence[str], result: str, sources: bytes = b"") -> bytes:
    def make() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            zig(*arguments, folder=Path(folder))
            return (Path(folder) / result).read_bytes()

    stamp = ZIG.stat().st_size
    return remembered("zig", f"{stamp} {arguments}".encode() + sources, make)


@functools.cache
def c_object(arch: str, source: str) -> bytes:
    """One of our own C files, compiled."""
    sources = b"".join(path.read_bytes() for path in sorted(C_FOLDER.iterdir()))
    command = ("cc", *C_TARGETS[arch], *C_FLAGS, "-c", str(C_FOLDER / source), "-o", "o.o")
    return _made(command, "o.o", sources)


@functools.cache
def helpers(arch: str) -> bytes:
    """The compiler's support library. It takes seconds to build, and few kernels need it."""
    options = ("-O", "ReleaseFast", "-fPIC", "-fstrip", "-fno-compiler-rt", "-ffunction-sections")
    source = str(ZIG.parent / "lib/compiler_rt.zig")
    return _made(("build-lib", *C_TARGETS[arch], *options, source), "libcompiler_rt.a")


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
        if any(map(HELPER.search, objects)):
            (folder / "helpers.a").write_bytes(helpers(arch))
            inputs += ["helpers.a", "--exclude-libs=ALL", "--gc-sections"]
        options = ("-shared", "-Bsymbolic", "--strip-debug", "--threads=1", "-z", "noexecstack")
        zig("ld.lld", *options, *inputs, "-o", "kernels.so", folder=folder)
        return (folder / "kernels.so").read_bytes()
