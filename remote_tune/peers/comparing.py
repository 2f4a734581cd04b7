"""Timing our export and a model's own runtime in turns, and checking what each gives."""

import contextlib
import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.inputs import SampleSource
from remote_tune.api.models.results import ModelResult
from remote_tune.api.models.running import run_model
from remote_tune.api.session import Session
from remote_tune.checking.allowances import error
from remote_tune.checking.process import RUNTIMES, CannotRun, RemoteFile
from remote_tune.checking.reference import Arrays, Reference
from remote_tune.errors import CheckError, Error, option
from remote_tune.export.library import build_library
from remote_tune.graph.model import Model
from remote_tune.peers.libraries import Library, PeerUnavailable, makers_library, own_library
from remote_tune.peers.results import PeerResult
from remote_tune.program.program import FRAME, Buffer, Host, HostKind, Program, Role
from remote_tune.program.trial import Measurement, Outcome, Timing
from remote_tune.records.entries import PeerComparison, SideFigures
from remote_tune.records.speedup import compare
from remote_tune.records.store import Records
from remote_tune.runtime.platforms import Platform
from remote_tune.tuning.model.choices import study_of

ROUNDS = 3  # each opens both sides anew, so that their memory lies elsewhere
FEWEST_TURNS, MOST_TURNS, ROUND_MS = 2, 10, 3000.0
LIMIT_S = 600.0  # to open a model, or to take a turn
SAME, ALIKE = 1e-3, 0.1  # of an output's largest value
SETTINGS = {"onnxruntime": "its CPU provider, every graph optimisation", "litert": "XNNPACK"}


@dataclass(frozen=True)
class _Side:
    program: Program
    files: dict[str, bytes]

    def on(self, threads: int) -> "_Side":
        assert self.program.host
        host = dataclasses.replace(self.program.host, threads=threads)
        return _Side(dataclasses.replace(self.program, host=host), self.files)


def compare_model(
    session: Session,
    model: Model | DropIn,
    inputs: Mapping[str, Any] | None = None,
    *,
    runtime: str | Path | None = None,
    samples: SampleSource | None = None,
    check: bool = True,
) -> PeerResult:
    """Time our best on record beside the model's own runtime, on the session's board.

    `runtime` names that runtime's shared library; by default it is the one in its makers' wheel.
    `samples` are as for `run_model`.
    Raises Error if that library cannot load or run there, or if either side's values are wrong.
    """
    peer = RUNTIMES[model.path.suffix.lower()]
    platform = Platform.of(next(x.cpu for x in session.board.devices if x.cpu))
    library = (
        own_library(Path(runtime), platform)
        if runtime
        else makers_library(peer, platform, session.notify)
    )
    ran = run_model(session, model, inputs, samples=samples, check=check)
    file, given, right = _on_host(model, ran)
    theirs = _peer_side(ran, library, file, given, right)
    ours = _our_side(session, model, ran, theirs)
    given = {**given, **{FRAME + name: ran.inputs[name] for name in ran.model.imported.frames}}
    with contextlib.ExitStack() as stack:
        cpu = session if session.device.cpu else stack.enter_context(session.on("cpu"))
        threads = _best_threads(cpu, theirs, given, peer.title)
        sides = [ours.on(cpu.threads), theirs.on(threads)]
        turns = min(max(int(ROUND_MS / (3 * ran.latency_ms)), FEWEST_TURNS), MOST_TURNS)
        rounds = [
            _measure(cpu, sides, given, turns, ("our export", peer.title)) for _ in range(ROUNDS)
        ]
    (_, our_outputs), (first, their_outputs) = rounds[0]
    times = [[ms for x in rounds for ms in x[n][0].samples_ms] for n in (0, 1)]
    figures = [
        SideFigures(
            statistics.median(times[n]), rounds[0][n][0].open_ms, rounds[0][n][0].memory_bytes
        )
        for n in (0, 1)
    ]
    settings = f"{SETTINGS[peer.key]}, {threads} of {cpu.threads} threads"
    is_tuned = any(row.schedule == "tuned" for row in ran.layers)
    version, speedup = first.message or library.version, compare(times[1], times[0])
    comparison = PeerComparison(
        peer.key, version, settings, figures[0], figures[1], speedup, is_tuned
    )
    values = _checked(ran, our_outputs, their_outputs, right) if check else "unchecked"
    with Records() as records:
        if records.writable:
            records.set_comparison(study_of(records, ran.model, ran.target), comparison)
    return PeerResult(ran, comparison, values)


def _on_host(model: Model | DropIn, ran: ModelResult) -> tuple[bytes, Arrays, Arrays]:
    """Return the file that the peer runs, its inputs in order, and its outputs on this machine."""
    imported = (model.front if isinstance(model, DropIn) else model).imported
    kept = [state.output for state in imported.graph.states if state.output]
    names = list(model.outline.outputs if isinstance(model, DropIn) else [*imported.outputs, *kept])
    known = imported.for_runtime(ran.inputs)
    with contextlib.closing(RemoteFile(model.path, LIMIT_S, imported.subgraph)) as file:
        try:
            content, inputs, outputs = Reference(file, names).standalone(known)
            right = Reference(file, outputs).run(known)
        except CannotRun as reason:
            raise Error(f"{file.runtime.title} cannot run {model}: {reason}") from None
    return (
        content,
        {name: known[name] for name in inputs},
        {name: np.asarray(right[name]) for name in outputs},
    )


def _buffers(arrays: Arrays, role: Role) -> list[Buffer]:
    return [Buffer(name, x.dtype.name, x.shape, role) for name, x in arrays.items()]


def _side(host: Host, files: Mapping[str, bytes], tensors: Sequence[Buffer]) -> _Side:
    stored = (Buffer(name, "uint8", (len(x),), Role.CONSTANT) for name, x in files.items())
    return _Side(Program((*stored, *tensors), (), (), host=host), dict(files))


def _peer_side(
    ran: ModelResult, library: Library, file: bytes, given: Arrays, right: Arrays
) -> _Side:
    kind = HostKind(RUNTIMES[ran.model.path.suffix.lower()].key)
    subgraph = ran.model.imported.subgraph if file == ran.model.path.read_bytes() else 0
    host = Host(kind, "%runtime", "%model", subgraph=subgraph)
    tensors = [*_buffers(given, Role.INPUT), *_buffers(right, Role.OUTPUT)]
    return _side(host, {"%runtime": library.content, "%model": file}, tensors)


def _our_side(session: Session, model: Model | DropIn, ran: ModelResult, theirs: _Side) -> _Side:
    """A drop-in runs inside the runtime, as it will in the user's program."""
    built = build_library(model, session)
    library = b"".join(built.library)
    if isinstance(model, Model):
        keys = {x: FRAME + x if x in model.imported.frames else x for x in model.inputs}
        inputs = _buffers({key: ran.inputs[name] for name, key in keys.items()}, Role.INPUT)
        outputs = (dataclasses.replace(x, sizes=()) for x in model.tensors if x.is_result)
        return _side(Host(HostKind.EXPORT, "%export"), {"%export": library}, [*inputs, *outputs])
    assert theirs.program.host
    files = theirs.files | {"%export": library} | ({"%rewritten": built.onnx} if built.onnx else {})
    host = dataclasses.replace(
        theirs.program.host, drop_in="%export", model="%rewritten" if built.onnx else "%model"
    )
    return _side(host, files, [x for x in theirs.program.buffers if x.role is not Role.CONSTANT])


def _best_threads(cpu: Session, peer: _Side, given: Arrays, title: str) -> int:
    """A small model is often faster on fewer threads."""
    if len(counts := sorted({cpu.threads, -(-cpu.threads // 2), 1})) == 1:
        return counts[0]
    times = {n: _measure(cpu, [peer.on(n)], given, 3, [title])[0][0].latency_ms for n in counts}
    return min(counts, key=lambda n: times[n] or math.inf)


def _measure(
    cpu: Session, sides: Sequence[_Side], given: Arrays, turns: int, titles: Sequence[str]
) -> list[tuple[Measurement, list[bytes]]]:
    files = {name: np.frombuffer(x, np.uint8) for side in sides for name, x in side.files.items()}
    timing = Timing(turns, turns, run_limit_s=LIMIT_S, build_limit_s=LIMIT_S)
    results = cpu.time_hosted([side.program for side in sides], {**given, **files}, timing)
    for title, (measurement, _) in zip(titles, results, strict=True):
        if measurement.outcome is Outcome.COMPILE_ERROR:
            cure = f"install what it lacks, or name another library with {option('runtime')}"
            raise PeerUnavailable(
                f"{title} cannot load on the board: {measurement.message}; {cure}"
            )
        if measurement.outcome is not Outcome.OK:
            raise Error(f"{title} cannot run the model on the board: {measurement.message}")
    return results


def _distance(outputs: Sequence[bytes], right: Arrays) -> float:
    """The largest error, as a share of an output's largest value. A buffer may have room left."""
    pairs = list(zip(outputs, right.values(), strict=True))
    if any(len(data) < x.nbytes for data, x in pairs):
        return math.inf
    return max(error(np.frombuffer(data, x.dtype, x.size).reshape(x.shape), x) for data, x in pairs)


def _checked(
    ran: ModelResult, ours: Sequence[bytes], theirs: Sequence[bytes], right: Arrays
) -> str:
    """Hold our export to the run that was checked, and the peer to itself on this machine."""
    title, model = RUNTIMES[ran.model.path.suffix.lower()].title, ran.model
    own, peers = _distance(ours, ran.outputs), _distance(theirs, right)
    # The operators that stayed with the peer ran here in the checked run, and now on the board.
    if own > (ALIKE + 2 * peers if model.imported.is_part else SAME):
        raise CheckError(
            f"wrong_result: our export is {own:.2g} of the largest output from the checked run"
        )
    # Another processor rounds otherwise, and that grows through a quantised model.
    if peers > ALIKE and not (model.quantized or model.imported.draws):
        raise CheckError(
            f"on the board, {title} is {peers:.2g} of the largest output from its values here"
        )
    return f"{ran.verdict.text}. On the board, {title} is within {peers:.2g} of its values here"
