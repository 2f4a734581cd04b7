"""An operator or a model as a C library that needs neither Python nor TVM."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remote_tune.api.explanation import profile_target
from remote_tune.api.models.drop_in import DropIn, stayed_note
from remote_tune.api.models.fastest import move_to_fastest
from remote_tune.api.models.inputs import given_inputs
from remote_tune.api.models.running import run_model
from remote_tune.api.session import Session
from remote_tune.cards import printable
from remote_tune.checking.verdict import Verdict
from remote_tune.devices.device import Board, Kind
from remote_tune.devices.profiles import load_profile
from remote_tune.errors import UsageError, option
from remote_tune.export import texts
from remote_tune.export.building import Built, build
from remote_tune.export.folder import EXAMPLE, prefix_for, prepare_folder, write_export
from remote_tune.export.manifest import manifest, program_files
from remote_tune.export.ownership import stamped_c, stamped_script
from remote_tune.export.profile_check import check_here
from remote_tune.export.tables import Contents
from remote_tune.files import scratch_folder
from remote_tune.graph.model import Model
from remote_tune.images.preprocessing import ImageInput
from remote_tune.lowering.arithmetic import notes_on
from remote_tune.runtime import toolchain
from remote_tune.runtime.platforms import ARCHITECTURES, LINUX, Platform
from remote_tune.schedules.limits import Target
from remote_tune.spilling import pieces
from remote_tune.workloads.base import Workload

# Names whose functions or files would clash with libc's, or with the example's.
RESERVED = {"rt", "c", "m", "dl", "pthread", "shm", "sem", "mq", "example"}

ADDED_LINES = {
    "onnxruntime": "load {model!r}, after options.register_custom_ops_library({library!r})",
    "litert": "Interpreter(..., experimental_delegates=[load_delegate({library!r})])",
}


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
    os: str = LINUX
    notes: tuple[str, ...] = ()  # on its schedules and types
    runtime: str = ""  # the one that it is a drop-in for
    stayed: tuple[str, ...] = ()  # the operators that are left to that

    @property
    def usage(self) -> str:
        if not self.runtime:
            return f"example   {texts.build_line(self.name, self.prefix)}"
        model, library = (str(self.folder / x) for x in (f"{self.name}.onnx", f"lib{self.name}.so"))
        library = library if "/" in library else f"./{library}"
        return f"use       {ADDED_LINES[self.runtime].format(model=model, library=library)}"

    def __str__(self) -> str:
        device = self.target.device
        is_simulated = self.tuned and device.simulated
        source = " on a simulated board, not on this device" if is_simulated else ""
        lines = (self.verdict.text, *self.verdict.notes) if self.verdict else ()
        check = "".join(
            f"  {'' if number else 'check':10}{printable(line)}\n"
            for number, line in enumerate(lines)
        )
        check += "".join(f"  note      {printable(note)}\n" for note in self.notes)
        system = "" if self.os == LINUX else f"{self.os} on "
        return (
            f"wrote lib{self.name}.so for {system}{self.arch} and {device.name} to {self.folder}\n"
            f"  schedules {self.tuned} of {self.tunable} tuned{source}\n"
            f"{check}"
            f"  sha256    {self.sha256}\n"
            f"  {self.usage}"
        )


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name) or name in RESERVED:
        raise UsageError(f"{option('name', name)} must be a free C identifier, such as my_model")


def writes_onnx(workload: object) -> bool:
    return isinstance(workload, DropIn) and workload.runtime.key == "onnxruntime"


def export_library(
    workload: str | Workload | Model | DropIn,
    folder: str | Path,
    where: Session | str,
    *,
    device: str | None = None,
    threads: int | None = None,
    name: str = "model",
    inputs: Mapping[str, Any] | None = None,
    os: str | None = None,
    check: bool = True,
) -> Exported:
    """Export with the best schedules on record, for a session's board or for a profile's name.

    `device`, `threads` and `os` choose within a profile. Unless `check` is false, a model is first
    run and checked, on `inputs` or on made-up values: on the session's board, or for a profile on
    this machine. Nothing is written if anything fails, or if a file of the user's is in the way.
    """
    check_name(name)
    folder, has_onnx = Path(folder), writes_onnx(workload)
    model = workload.largest if isinstance(workload, DropIn) else workload
    if isinstance(model, Model) and not isinstance(where, str) and where.contenders:
        prepare_folder(folder, name, bool(where.board.of_kind(Kind.OPENCL)), has_onnx)
        move_to_fastest(where, model)
    board, target, platform = _destination(where, device, threads, os)
    prepare_folder(folder, name, target.backend.sends_source, has_onnx)
    _check_name_is_free(name, platform)
    built, verdict, notes = build(workload, board, target, platform, name), None, list[str]()
    if isinstance(workload, Model | DropIn) and isinstance(model, Model):
        verdict, notes = _checked(workload, where, target, inputs, check)
        notes += notes_on(model, target)

    prefix, stayed = (
        prefix_for(folder, name),
        workload.stayed if isinstance(workload, DropIn) else (),
    )
    files = {} if stayed else _plain_files(name, prefix, built.parts[0])
    files |= {f"{name}.onnx": built.onnx} if built.onnx else {}
    write_export(folder, name, prefix, {**files, f"lib{name}.so": pieces(built.library)})
    what = folder, name, target, platform.arch, built.sha256, built.tuned, built.tunable, prefix
    runtime = workload.runtime.key if isinstance(workload, DropIn) else ""
    return Exported(
        *what, verdict, platform.os, (*built.notes, *notes), runtime, (*map(str, stayed),)
    )


def build_library(model: Model | DropIn, session: Session) -> Built:
    """Build for a session's board, with no check and no files."""
    return build(model, *_destination(session, None, None, None), "model")


def _checked(
    model: Model | DropIn,
    where: Session | str,
    target: Target,
    inputs: Mapping[str, Any] | None,
    check: bool,
) -> tuple[Verdict, list[str]]:
    """Return the check's verdict, and a note on any operators that stay with the runtime."""
    if not check:
        verdict = Verdict.unchecked("no check was asked for")
    elif isinstance(where, str):
        verdict = check_here(model, where, target, inputs)
    else:
        verdict = run_model(where, model, inputs).verdict
    if not isinstance(model, DropIn) or not model.stayed:
        return verdict, []
    return verdict, [stayed_note(model, given_inputs(model, inputs))]


def _plain_files(name: str, prefix: str, contents: Contents) -> dict[str, bytes]:
    program, tensors = contents.program, contents.tensors
    facts = {"name": name, **manifest(program, contents.constants)}
    if contents.frames:
        facts["frames"] = {x: _frame_facts(own) for x, own in contents.frames.items()}
    files = {prefix + file: content for file, content in program_files(program, facts).items()}
    files[f"{name}.h"] = stamped_c(texts.header(name, tensors, program.dimensions))
    files[prefix + EXAMPLE] = stamped_c(texts.example(name, prefix, tensors))
    scripts = texts.build_files(name) | {f"{name}_numpy.py": texts.python_module(name)}
    return files | {file: stamped_script(text) for file, text in scripts.items()}


def _frame_facts(image: ImageInput) -> dict[str, Any]:
    placement = image.frame_placement
    return {"frame": str(image.frame), "scale": placement.scale, "offset": placement.offset}


def _destination(
    where: Session | str, device: str | None, threads: int | None, os: str | None
) -> tuple[Board, Target, Platform]:
    if isinstance(where, str):
        board, target = load_profile(where).board, profile_target(where, device, threads)
    else:
        board, target = where.board, where.target
    cpu = next(d.cpu for d in board.devices if d.cpu)
    own = cpu.os or LINUX
    if (system := own if os is None else os.strip().lower()) not in ARCHITECTURES:
        raise UsageError(f"{option('os')} must be {' or '.join(ARCHITECTURES)}, not {os!r}")
    if system != own and not isinstance(where, str):
        raise UsageError(f"the board runs {own}: for {option('os', system)}, export for a profile")
    if target.device.cpu:
        there = dataclasses.replace(target.device.cpu, os="" if system == LINUX else system)
        target = dataclasses.replace(target, device=dataclasses.replace(target.device, cpu=there))
    return board, target, Platform(cpu.arch, system)


def _check_name_is_free(name: str, platform: Platform) -> None:
    if name == "model":
        return
    with scratch_folder() as scratch:
        (scratch / f"{name}.h").write_text(texts.header(name, ()), "ascii")
        (scratch / "example.c").write_text(texts.example(name, "", ()), "ascii")
        flags = toolchain.C_TARGETS[Platform(platform.arch)]
        try:
            toolchain.zig("cc", *flags, "-c", "example.c", folder=scratch)
        except toolchain.ToolError:
            message = f"{option('name', name)} is taken by C or its library: choose another"
            raise UsageError(message) from None
