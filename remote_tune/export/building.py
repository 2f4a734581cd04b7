"""An export's library: its Programs with the best schedules on record, linked to the runtime."""

import hashlib
from dataclasses import dataclass

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.session import as_workload
from remote_tune.devices.device import Board, Kind
from remote_tune.export import tables
from remote_tune.export.manifest import manifest
from remote_tune.export.tables import Contents, DropInTables, Identity, Port, Ports, WeightRange
from remote_tune.graph.model import Model
from remote_tune.graph.outline import Outline
from remote_tune.lowering.fit import check_fit
from remote_tune.program.program import Buffer, Role
from remote_tune.program.sizes import laid_out, min_shape
from remote_tune.records import history
from remote_tune.records.store import Records
from remote_tune.runtime.encoding import Settings
from remote_tune.runtime.platforms import Platform
from remote_tune.schedules.candidates import Candidates
from remote_tune.schedules.limits import Target
from remote_tune.tuning.model.choices import compile_best
from remote_tune.workloads.base import Operator, Workload

# A Program's contents, how many of its layers are tuned and could be, and notes on their schedules.
_Part = tuple[Contents, int, int, tuple[str, ...]]


@dataclass(frozen=True)
class Built:
    library: list[tables.Bytes]  # its file, in parts
    parts: tuple[Contents, ...]
    sha256: str
    tuned: int
    tunable: int
    notes: tuple[str, ...]
    onnx: bytes = b""  # the model that a drop-in for ONNX Runtime goes with


def build(
    subject: str | Workload | Model | DropIn,
    board: Board,
    target: Target,
    platform: Platform,
    name: str,
) -> Built:
    # Where all cores are alike, the user's own affinity is left alone.
    is_mixed = len(board.of_kind(Kind.CPU)) > 1
    cores = target.device.cpu.cores if target.device.cpu and is_mixed else ()
    settings = Settings(target.device, target.threads, cores, one_source=True)
    if isinstance(subject, Model | DropIn):
        models = subject.parts if isinstance(subject, DropIn) else [subject]
        found = [_of_model(model, target, settings) for model in models]
    else:
        found = [_of_workload(as_workload(subject), target, settings)]
    parts, tuned, tunable, notes = zip(*found, strict=True)
    hashes = [manifest(part.program, part.constants)["sha256"] for part in parts]
    sha256 = hashlib.sha256(repr(hashes).encode()).hexdigest() if parts[1:] else hashes[0]
    drop_in, onnx = _drop_in(subject) if isinstance(subject, DropIn) else (None, b"")
    library, remarks = tables.link(name, platform, parts, drop_in), dict.fromkeys(sum(notes, ()))
    return Built(library, parts, sha256, sum(tuned), sum(tunable), tuple(remarks), onnx)


def _drop_in(model: DropIn) -> tuple[DropInTables, bytes]:
    ports, onnx = [_ports(part, model.outline) for part in model.parts], b""
    if model.runtime.key == "litert":
        from remote_tune.export.litert_drop_in import located

        ports, identity = located(model, ports)
    else:
        from remote_tune.export.onnx_drop_in import rewritten

        # Whatever its schedules, a library for the same parts of the same file gives their values.
        facts = [(part.imported.digest, part.is_halved, part.sum) for part in model.parts]
        identity = Identity(model.name, hashlib.sha256(repr((facts, ports)).encode()).hexdigest())
        onnx = rewritten(model, ports, identity.id)
    return DropInTables(model.runtime.key, identity, ports, not model.stayed), onnx


def _ports(part: Model, outline: Outline) -> Ports:
    imported, tensors = part.imported, {x.name: x for x in part.tensors}
    inputs = [Port(name, tensors[name]) for name in part.inputs]
    for name, x in imported.fixed.items():
        inputs.append(Port(name, Buffer(name, x.dtype.name, x.shape, Role.INPUT), x.tobytes()))
    names = zip(imported.outputs, part.output_names, strict=True)
    outputs = [Port(name, tensors[own]) for name, own in names if name in outline.makers]
    return Ports(inputs, sorted(outputs, key=lambda x: min_shape(x.tensor, ()) != x.tensor.shape))


def _of_model(model: Model, target: Target, settings: Settings) -> _Part:
    built, imported = compile_best(model, target), model.imported
    arrays = built.constants | {
        name: laid_out({name: x}, [b for b in built.program.buffers if b.name == name], ())[name]
        for name, x in model.initial_state.items()
        if x.tobytes().strip(b"\0")
    }
    constants = {key: values.reshape(-1).view("u1").data for key, values in arrays.items()}
    own_names = [*imported.inputs, *imported.outputs]
    pairs = zip(model.tensors, own_names, strict=True)
    scales = {t.name: imported.scales[own] for t, own in pairs if own in imported.scales}
    scales = {name: x for name, x in scales.items() if name not in imported.frames}
    contents = Contents(
        built.program,
        settings,
        built.objects,
        model.tensors,
        constants,
        scales,
        frames=imported.frames,
    )
    return contents, built.schedules.count("tuned"), len(model.workloads), built.notes


def _of_workload(workload: Workload, target: Target, settings: Settings) -> _Part:
    check_fit(workload, target)
    with Records() as records:
        best = history.best_candidate(records, Candidates(workload, target))
    builder = best.candidate.emit()
    tensors = [tensor for tensor in workload.tensors if tensor.is_given or tensor.is_result]
    program, weight_range = builder.program(), _weight_range(workload)
    contents = Contents(program, settings, builder.objects, tensors, {}, {}, weight_range)
    return contents, int(best.is_tuned), 1, (history.OUTDATED,) if best.is_fallback else ()


def _weight_range(workload: Workload) -> WeightRange | None:
    if not isinstance(workload, Operator) or not (workload.reduce_range or workload.symmetric):
        return None
    asked = "reduce_range=yes" if workload.reduce_range else "symmetric=yes"
    return WeightRange(workload.operands[1].name, asked, *workload.weight_range)
