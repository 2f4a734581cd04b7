"""An operator or a model as a C library that needs neither Python nor TVM."""

import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remote_tune.api import selection
from remote_tune.api.explanation import profile_target
from remote_tune.api.session import Session, as_workload
from remote_tune.cards import printable
from remote_tune.compiler import toolchain
from remote_tune.devices.device import Kind
from remote_tune.devices.profiles import load_profile
from remote_tune.errors import Error, UsageError
from remote_tune.export import tables
from remote_tune.export.folder import prefix_for, write_export
from remote_tune.export.manifest import manifest, program_files
from remote_tune.models.checking.verdict import Verdict
from remote_tune.models.model import Model
from remote_tune.models.running import assemble_best, run_model
from remote_tune.program.program import Program
from remote_tune.records import history
from remote_tune.records.store import Records
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.limits import Target
from remote_tune.workloads.base import Workload

C_FOLDER = Path(__file__).parent / "c"
EXPORTED = ("open", "set_input", "run", "get_output", "device", "error", "close")
# Names whose functions or files would clash with the library's own, or with libc's.
RESERVED = {"backend", "driver", "rt", "c", "m", "dl", "pthread", "shm", "sem", "mq", "example"}


@dataclass(frozen=True)
class Exported:
    folder: Path
    name: str
    target: Target
    arch: str
    sha256: str
    tuned: int  # layers whose schedule came from a record
    tunable: int
    prefix: str = ""  # of example.c, program.json and kernels.cl, where another export has those
    verdict: Verdict | None = None  # on a model's values

    def __str__(self) -> str:
        device = self.target.device
        source = " on a simulated board, not on this device" if device.simulated else ""
        check = f"  check     {printable(self.verdict.text)}\n" if self.verdict else ""
        return (
            f"wrote lib{self.name}.so for {self.arch} and {device.name} to {self.folder}\n"
            f"  schedules {self.tuned} of {self.tunable} tuned{source * bool(self.tuned)}\n"
            f"{check}"
            f"  sha256    {self.sha256}\n"
            f"  example   {tables.build_line(self.name, self.prefix)}"
        )


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name) or name in RESERVED:
        raise UsageError(f"--name {name!r} must be a free C identifier, such as my_model")


def export_library(
    workload: str | Workload | Model,
    folder: str | Path,
    where: Session | str,
    *,
    device: str | None = None,
    threads: int | None = None,
    name: str = "model",
    inputs: Mapping[str, Any] | None = None,
) -> Exported:
    """Export with the best schedules on record, for a session's board or for a profile's name.

    `device` and `threads` choose within a profile. With a session, a model is first run and
    checked, on `inputs` or on random values. Nothing is written if anything fails.
    """
    check_name(name)
    if isinstance(where, str):
        board, target = load_profile(where).board, profile_target(where, device, threads)
    else:
        board, target = where.board, where.target
    clusters = [d.cpu for d in board.of_kind(Kind.CPU) if d.cpu]
    arch = clusters[0].arch
    if arch not in toolchain.C_TARGETS:
        raise Error(f"cannot link for {arch}, only for {', '.join(toolchain.C_TARGETS)}")

    constants: dict[str, bytes] = {}
    verdict = None
    if isinstance(workload, Model):
        verdict = Verdict.unchecked("a profile has no board to run the model on")
        if not isinstance(where, str):
            verdict = run_model(where, workload, inputs).verdict
        assembly = assemble_best(workload, target)
        program, objects, tensors = assembly.program, assembly.objects, workload.tensors
        constants = {key: values.tobytes() for key, values in assembly.constants.items()}
        tuned, tunable = assembly.schedules.count("tuned"), len(workload.workloads)
    else:
        workload = as_workload(workload)
        selection.check_fit(workload, target)
        with Records() as records:
            candidate, tuned = history.best_candidate(records, Candidates(workload, target))
        builder = candidate.emit()
        program, objects = builder.program(), builder.objects
        tensors, tunable = tuple(t for t in workload.tensors if t.is_given or t.is_result), 1

    # Where all cores are alike, the user's own affinity is left alone.
    cores = target.device.cpu.cores if target.device.cpu and len(clusters) > 1 else ()
    folder, facts = Path(folder), {"name": name, **manifest(program, constants)}
    prefix = prefix_for(folder, name)
    files = {prefix + file: content for file, content in program_files(program, facts).items()}
    files[f"{name}.h"] = tables.header(name, tensors).encode()
    files[f"{prefix}example.c"] = tables.example(name, prefix, tensors).encode()
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "out").mkdir()
        for file, content in files.items():
            (work / "out" / file).write_bytes(content)
        try:
            source = f"out/{prefix}example.c"
            toolchain.zig("cc", *toolchain.C_TARGETS[arch], "-c", source, "-o", "e.o", folder=work)
        except Error:
            raise UsageError(
                f"--name {name} is taken by C or its library: choose another"
            ) from None
        _link(work, name, arch, program, target, cores, constants, objects)
        files[f"lib{name}.so"] = (work / f"out/lib{name}.so").read_bytes()
    write_export(folder, prefix, files)
    return Exported(
        folder, name, target, arch, facts["sha256"], int(tuned), tunable, prefix, verdict
    )


def _link(
    work: Path,
    name: str,
    arch: str,
    program: Program,
    target: Target,
    cores: Sequence[int],
    constants: Mapping[str, bytes],
    objects: Sequence[bytes],
) -> None:
    source, included = tables.tables(program, target, cores, constants)
    symbols = " ".join(f"{name}_{suffix};" for suffix in EXPORTED)
    files = {path.name: path.read_bytes() for path in C_FOLDER.iterdir()} | included
    files["runtime.h"] = (toolchain.C_FOLDER / "runtime.h").read_bytes()
    files |= {
        "tables.c": source.encode(),
        "symbols": f"{{ global: {symbols} local: *; }};".encode(),
    }
    for file, content in files.items():
        (work / file).write_bytes(content)
    parts = ["opencl.c", "driver.c"]
    if target.device.cpu:
        parts = [
            "cpu.c",
            *toolchain.write_objects([toolchain.c_object(arch, "runtime.c"), *objects], work),
        ]
    flags = (*toolchain.C_TARGETS[arch], *toolchain.C_FLAGS, f"-DLIBRARY_NAME={name}")
    linking = ("-shared", "-s", f"-Wl,--version-script=symbols,-soname,lib{name}.so,-z,defs")
    toolchain.zig(
        "cc",
        *flags,
        *linking,
        "library.c",
        "tables.c",
        *parts,
        "-o",
        f"out/lib{name}.so",
        folder=work,
    )
