"""A trial of hosted models, as `c/hosted.c` reads and answers it."""

from collections.abc import Mapping, Sequence

from remote_tune.program.program import FRAME, Buffer, HostKind, Role
from remote_tune.program.trial import Measurement, Outcome, Result, TensorDigest, Trial
from remote_tune.runtime.answers import take_failure
from remote_tune.runtime.encoding import Reader, Settings, Writer, put_settings
from remote_tune.runtime.requests import MEASURE_HOSTED

# In the order of ONNX's numbers for them, from 1.
ONNX_TYPES = (
    *("float32", "uint8", "int8", "uint16", "int16", "int32", "int64", "", "bool"),
    *("float16", "float64", "uint32", "uint64"),
)


def request(trial: Trial, settings: Settings, paths: Mapping[str, str]) -> bytes:
    """Encode a trial, given its tensors' files by digest. A bad one raises a built-in error."""
    out, files = Writer(), {"": "", **{x.name: paths[x.digest] for x in trial.inputs}}
    out.numbers(MEASURE_HOSTED)
    put_settings(out, settings)
    out.numbers(trial.timing.max_samples, len(trial.programs))
    for program in trial.programs:
        if not (host := program.host):
            raise ValueError("only some of its programs are hosted")
        out.numbers(tuple(HostKind).index(host.kind), host.threads, host.subgraph)
        out.texts(files[host.library], files[host.model], files[host.drop_in])
        for role in (Role.INPUT, Role.OUTPUT):
            _put_tensors(out, [x for x in program.buffers if x.role is role], files)
    return bytes(out.data)


def _put_tensors(out: Writer, tensors: Sequence[Buffer], files: Mapping[str, str]) -> None:
    out.numbers(len(tensors))
    for x in tensors:
        out.texts(x.name.removeprefix(FRAME), files[x.name] if x.is_given else "")
        out.numbers(ONNX_TYPES.index(x.dtype) + 1, x.item_bytes, x.nbytes)
        out.counted(x.shape)


def output_name(program: int, output: int) -> str:
    return f"{program}:{output}"


def take_result(answer: Reader, trial: Trial) -> tuple[Result, dict[str, bytes]]:
    """Read a result, in which a message is a library's version. A damaged one raises ValueError."""
    measurements, outputs = [], {}
    for position, program in enumerate(trial.programs):
        if failure := take_failure(answer):
            measurements.append(failure.measurement)
            continue
        open_ms, version = answer.real(), answer.text()
        for number in range(sum(x.role is Role.OUTPUT for x in program.buffers)):
            outputs[output_name(position, number)] = answer.blob()
        memory_bytes = answer.number()
        samples = tuple(answer.real() for _ in range(trial.timing.max_samples))
        facts = {"open_ms": open_ms, "memory_bytes": memory_bytes}
        measurements.append(Measurement(Outcome.OK, version, samples, **facts))  # type: ignore[arg-type]
    names = tuple(TensorDigest(name, "") for name in outputs)
    return Result(trial.id, tuple(measurements), names), outputs
