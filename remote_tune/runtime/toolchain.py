"""Compiling C and linking for any board, with the `ziglang` package. Android needs no NDK."""

import functools
import io
import os
import re
import shutil
import subprocess
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import ziglang

from remote_tune.cache import cached
from remote_tune.errors import Error
from remote_tune.files import no_room, scratch_folder
from remote_tune.folders import HOME_VARIABLE, private_cache
from remote_tune.runtime.platforms import ANDROID, DYNAMIC_LINKERS, Platform

C_FOLDER = Path(__file__).parent / "c"
ZIG = Path(ziglang.__file__).parent / "zig"

# The runtime may run on any core, and so on a Cortex-A53 with erratum 835769.
ANY_AARCH64 = "-mcpu=generic+fix_cortex_a53_835769"
# glibc 2.27 is Ubuntu 18.04's, the oldest system that these boards still ship with.
C_TARGETS = {
    Platform("aarch64"): ("-target", "aarch64-linux-gnu.2.27", ANY_AARCH64),
    Platform("armv7"): ("-target", "arm-linux-gnueabihf.2.27", "-mcpu=generic+v7a+vfp3d16"),
    Platform("x86_64"): ("-target", "x86_64-linux-gnu.2.27"),
    Platform("aarch64", ANDROID): ("-target", "aarch64-linux-none", f"{ANY_AARCH64}+reserve_x18"),
}
C_FLAGS = (
    *("-std=c11", "-O2", "-g0", "-fPIC", "-fno-stack-protector", "-fvisibility=hidden"),
    *("-ffunction-sections", "-fdata-sections", "-Wall", "-Wextra", "-Werror"),
)
# Each part is compiled as one file, which takes a third of the time.
PARTS = {
    "core": (
        *("system", "status", "encoding", "geometry", "program"),
        *("quota", "thread_pool", "workspace", "hardware", "cpu", "opencl"),
        *("find_driver", "driver", "cache_folder", "binaries", "steps", "launches"),
    ),
    "instance": ("instance", "bindings", "shapes"),
    "onnxruntime": ("drop_in", "onnx_drop_in"),
    "litert": ("drop_in", "litert_nodes", "litert_drop_in"),
    "worker": (
        *("trial", "verification", "loader", "loaded_program", "caches", "measure"),
        *("hosted", "hosted_export", "hosted_onnx_runtime", "hosted_litert", "hosted_tflite"),
        *("frames", "requests", "worker_main"),
    ),
    "bionic_start": ("bionic_start",),
    "guest": ("system", "guest"),
}
# What LLVM calls where a core has no instruction: 64-bit division on armv7, say.
HELPER = re.compile(
    rb"__(?:aeabi_(?!unwind)|gnu_[fh]2|(?:extend|trunc|fix|float|u?div|u?mod)\w+[ifd]\d?\0)"
)
LIBM_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp10 exp2 expm1 fmod hypot "
    "ldexp lgamma log log10 log1p log2 nextafter pow remainder sin sincos sinh sqrt tan tanh tgamma"
)
ELF_OPTIONS = ("--threads=1", "-z", "noexecstack", "--gc-sections")
# As zig names its stand-ins for glibc, in the order in which it links them.
GLIBC = (
    "libm.so.6",
    "libc.so.6",
    "libld.so.2",
    "libpthread.so.0",
    "libdl.so.2",
    "libc_nonshared.a",
)
GLIBC_START = "crt1.o"
# Android 15 may have pages of 16 KB.
ANDROID_OPTIONS = ("-z", "max-page-size=16384", "--hash-style=both", "-z", "undefs", "-z", "now")
WORKING_BYTES = 8 << 20  # what zig may write beyond a copy of its inputs


class ToolError(Error):
    """The compiler or the linker refused what it was given."""


def zig(*arguments: str, folder: Path, cache: Path | None = None) -> None:
    """Run zig in a temporary folder. Raises ToolError, or an Error that names a full disk."""
    cache = cache or private_cache("zig") or folder / ".zig"
    variables = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(cache), "ZIG_LOCAL_CACHE_DIR": ".zig"}
    done = subprocess.run([ZIG, *arguments], cwd=folder, env=variables, capture_output=True)
    if not done.returncode:
        return
    # The linker maps its output, so on a full disk it dies of SIGBUS, and says nothing.
    inputs = {*folder.iterdir(), *(Path(word) for word in arguments if word.startswith("/"))}
    needed = WORKING_BYTES + sum(path.stat().st_size for path in inputs if path.is_file())
    if shutil.disk_usage(folder).free < needed:
        raise no_room(folder.parent, "temporary", "TMPDIR")
    if cache.exists() and shutil.disk_usage(cache).free < WORKING_BYTES:
        raise no_room(cache.parent, "cache", HOME_VARIABLE)
    said = done.stderr.decode(errors="replace").strip()
    raise ToolError(f"zig {arguments[0]} failed: {said or f'status {done.returncode}'}")


def _run(arguments: Sequence[str], files: Mapping[str, bytes], result: str = "out") -> bytes:
    with scratch_folder() as folder:
        for file, content in files.items():
            (folder / file).write_bytes(content)
        zig(*arguments, folder=folder)
        return (folder / result).read_bytes()


def _run_cached(arguments: Sequence[str], files: Mapping[str, bytes], result: str = "out") -> bytes:
    ingredients = b"".join([f"{ZIG.stat().st_size} {arguments}".encode(), *files.values()])
    return cached("zig", ingredients, lambda: _run(arguments, files, result))


@functools.cache
def c_files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(C_FOLDER.glob("*.[ch]"))}


def compile_arguments(platform: Platform, source: str) -> tuple[str, ...]:
    """Zig's arguments for compiling a source file to `out.o`."""
    bionic = ["-DBIONIC"] if platform.os == ANDROID else []
    return ("cc", *C_TARGETS[platform], *C_FLAGS, *bionic, "-c", source, "-o", "out.o")


def compile_c(platform: Platform, source: str) -> bytes:
    """Compile C, which may include the runtime's files, to an object."""
    files = c_files() | {"part.c": source.encode()}
    return _run_cached(compile_arguments(platform, "part.c"), files, "out.o")


@functools.cache
def c_object(platform: Platform, part: str) -> bytes:
    """Compile one of the PARTS."""
    return compile_c(platform, "".join(f'#include "{name}.c"\n' for name in PARTS[part]))


@functools.cache
def _helpers(platform: Platform) -> bytes:
    """The compiler's support library. It takes seconds to build, and only armv7 often needs it."""
    options = ("-O", "ReleaseFast", "-fPIC", "-fstrip", "-fno-compiler-rt", "-ffunction-sections")
    source = str(ZIG.parent / "lib/compiler_rt.zig")
    return _run_cached(
        ("build-lib", *C_TARGETS[platform], *options, source), {}, "libcompiler_rt.a"
    )


@functools.cache
def _bionic_stubs(platform: Platform) -> dict[str, bytes]:
    """Stubs of Android's libraries. Only libm's has symbols, so that it is dropped if unused."""
    names = [name + width for name in LIBM_FUNCTIONS.split() for width in ("", "f")]
    sources = {"libc.so": [], "libdl.so": [], "libm.so": names}
    stubs = {}
    for library, symbols in sources.items():
        text = "".join(f".globl {name}\n.type {name}, @function\n{name}:\n" for name in symbols)
        assemble = ("cc", *C_TARGETS[platform], "-c", "stub.s", "-o", "out.o")
        code = _run_cached(assemble, {"stub.s": f"{text}ret\n".encode()}, "out.o")
        linking = ("ld.lld", "-shared", "-soname", library, "stub.o", "-o", "out")
        stubs[library] = _run_cached(linking, {"stub.o": code})
    return stubs


@functools.cache
def _glibc_stubs(platform: Platform) -> dict[str, bytes]:
    """Stubs of glibc, which zig makes for its own first link. We call the linker ourselves, since
    `zig cc` has no way to ask it for the workaround of erratum 843419."""
    arguments = ("cc", *C_TARGETS[platform], "-rtlib=none", "-O2", "-s", "main.c")
    names = (GLIBC_START, *GLIBC)

    def make() -> bytes:
        content = io.BytesIO()
        with scratch_folder() as folder, zipfile.ZipFile(content, "w") as archive:
            (folder / "main.c").write_text("int main(void) { return 0; }", "ascii")
            zig(*arguments, folder=folder, cache=folder / ".zig")
            for name in names:
                archive.writestr(name, next(folder.rglob(name)).read_bytes())
        return content.getvalue()

    stored = cached("zig", f"{ZIG.stat().st_size} {arguments} {names}".encode(), make)
    with zipfile.ZipFile(io.BytesIO(stored)) as archive:
        return {name: archive.read(name) for name in names}


def _linker(platform: Platform) -> tuple[str, ...]:
    # The workaround costs other cores nothing, bar a branch in the rare code that needs it.
    errata = ["--fix-cortex-a53-843419"] if platform.arch == "aarch64" else []
    return ("ld.lld", *ELF_OPTIONS, *errata)


def _inputs(platform: Platform, objects: Sequence[bytes]) -> dict[str, bytes]:
    files = {f"{number}.o": content for number, content in enumerate(objects)}
    return files | ({"helpers.a": _helpers(platform)} if any(map(HELPER.search, objects)) else {})


def _link_for_android(
    platform: Platform, files: Mapping[str, bytes], inputs: Sequence[str], *options: str
) -> bytes:
    libraries = ("libc.so", "libdl.so", "--as-needed", "libm.so")
    arguments = (*_linker(platform), *ANDROID_OPTIONS, *options)
    return _run(
        (*arguments, *inputs, *libraries, "-o", "out"), {**files, **_bionic_stubs(platform)}
    )


def _link_for_linux(
    platform: Platform, files: Mapping[str, bytes], inputs: Sequence[str], *options: str
) -> bytes:
    arguments = (*_linker(platform), "-s", "--eh-frame-hdr", "-z", "now", *options, *inputs)
    return _run(
        (*arguments, "--as-needed", *GLIBC, "-o", "out"), {**files, **_glibc_stubs(platform)}
    )


def link(platform: Platform, objects: Sequence[bytes]) -> bytes:
    """Link a shared object. The process that loads it supplies the C library and the threads."""
    options = ("-shared", "-Bsymbolic", "--strip-debug", "--exclude-libs=ALL")
    files = _inputs(platform, objects)
    if platform.os == ANDROID:
        return _link_for_android(platform, files, [*files], *options)
    return _run((*_linker(platform), *options, *files, "-o", "out"), files)


def link_executable(platform: Platform, objects: Sequence[bytes]) -> bytes:
    if platform.os != ANDROID:
        files = _inputs(platform, objects)
        loader = ("--dynamic-linker", DYNAMIC_LINKERS[platform.arch])
        return _link_for_linux(platform, files, [GLIBC_START, *files], *loader)
    files = _inputs(platform, [*objects, c_object(platform, "bionic_start")])
    options = ("-pie", "-s", "--dynamic-linker", "/system/bin/linker64")
    return _link_for_android(platform, files, [*files], *options)


def link_library(
    platform: Platform,
    objects: Sequence[bytes],
    tables: Path,
    soname: str,
    symbols: Sequence[str],
    stays_loaded: bool = False,
    script: str = "",
) -> bytes:
    """A library for a user's program, which shows only these symbols.

    `tables` is an object file that holds weights, and so is neither copied nor searched.
    """
    files = _inputs(platform, objects)
    inputs = [str(tables), *files]
    files["symbols"] = f"{{ global: {'; '.join(symbols)}; local: *; }};".encode()
    options: tuple[str, ...] = ("-shared", "--version-script=symbols", "-soname", soname)
    options += ("-z", "nodelete") if stays_loaded else ()
    if script:
        files["script"], options = script.encode(), (*options, "--script=script")
    if platform.os == ANDROID:
        return _link_for_android(platform, files, inputs, "-s", *options)
    return _link_for_linux(platform, files, inputs, *options, "-z", "defs")
