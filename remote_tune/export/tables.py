"""An export's own C: what is built into it, and its functions under its name."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from remote_tune import spilling
from remote_tune.export import texts
from remote_tune.files import scratch_folder
from remote_tune.images.preprocessing import ImageInput
from remote_tune.program.program import Buffer, Program
from remote_tune.program.sizes import min_shape
from remote_tune.runtime import builds, segments, toolchain
from remote_tune.runtime.encoding import Settings, Writer, put_program, put_settings, put_shapes
from remote_tune.runtime.platforms import Platform

ALIGNMENT = 64
PUBLIC = '__attribute__((visibility("default")))'
Bytes = bytes | memoryview

# Each function's result, parameters and body. No name of the runtime's ends as one of these does.
FUNCTIONS = {
    "open": ("int", "instance **out", "return open_instance(&contents0_, out);"),
    "set_input": (
        "int",
        "instance *it, const char *x, const void *y",
        "return set_tensor(it, x, y);",
    ),
    "run": ("int", "instance *it", "return run_instance(it);"),
    "get_output": ("int", "instance *it, const char *x, void *y", "return get_tensor(it, x, y);"),
    "bind": ("int", "instance *it, const char *x, void *y", "return bind_tensor(it, x, y);"),
    "map": ("int", "instance *it, const char *x, void **y", "return map_tensor(it, x, y);"),
    "resize": (
        "int",
        "instance *it, const char *x, const int64_t *y",
        "return resize_tensor(it, x, y);",
    ),
    "shape": ("int", "instance *it, const char *x, int64_t *y", "return get_sizes(it, x, y);"),
    "reset": ("int", "instance *it", "return reset_state(it);"),
    "device": ("const char *", "instance *it", "return instance_device_name(it);"),
    "error": ("const char *", "void", "return last_message();"),
    "close": ("void", "instance *it", "close_instance(it);"),
    "set_cache": ("int", "const char *folder", "return set_cache_folder(folder);"),
    "set_threads": ("int", "int count", "return limit_threads(count);"),
    "count": ("int", "void", "return TENSORS_;"),
    "describe": (
        "const description *",
        "int n",
        "return n >= 0 && n < TENSORS_ ? &tensors_[n] : 0;",
    ),
}
SETTINGS = ("set_cache", "set_threads", "error")  # all that a library with only parts has
# The functions by which each runtime loads a library, under the names that it looks for.
ENTRY_POINTS = {
    "onnxruntime": {
        "RegisterCustomOps": (
            "void *",
            "void *options, const void *api",
            "return register_with_onnx_runtime(&drop_in_, options, api);",
        )
    },
    "litert": {
        "tflite_plugin_create_delegate": ("void *", "void", "return make_delegate(&drop_in_);"),
        "tflite_plugin_destroy_delegate": ("void", "void *it", "free_delegate(it);"),
    },
}


@dataclass(frozen=True)
class WeightRange:
    """The range that an option promised for an int8 tensor. Kernels are wrong outside it."""

    tensor: str
    option: str
    least: int
    most: int


@dataclass(frozen=True)
class Contents:
    program: Program
    settings: Settings
    objects: Sequence[bytes]  # a CPU's kernels
    tensors: Sequence[Buffer]  # those that its user gives and gets
    constants: Mapping[str, Bytes]  # and each first state that is not all zeros
    scales: Mapping[str, tuple[float, int]]  # and zero points, of quantised tensors
    weight_range: WeightRange | None = None
    frames: Mapping[str, ImageInput] = field(default_factory=dict)


@dataclass(frozen=True)
class Port:
    """A tensor that passes between a runtime and a part. These are `runtime/c/drop_in.h`'s."""

    file_name: str
    tensor: Buffer
    fixed: bytes | None = None
    index: int = 0


@dataclass(frozen=True)
class Ports:
    inputs: Sequence[Port]
    outputs: Sequence[Port]  # those of fixed shapes first
    states: Sequence[Port] = ()
    nodes: Sequence[int] = ()
    constant_nodes: int = 0
    keeps_variables: bool = False


@dataclass(frozen=True)
class Identity:
    """How a drop-in knows its model."""

    model: str
    id: str
    file_bytes: int = 0
    file_hash: int = 0
    graph_hash: int = 0


@dataclass(frozen=True)
class DropInTables:
    runtime: str
    identity: Identity
    ports: Sequence[Ports]  # of each part
    is_whole: bool  # whether its one part is the whole model


def link(
    name: str, platform: Platform, parts: Sequence[Contents], drop_in: DropInTables | None = None
) -> list[Bytes]:
    """The library's file, in parts."""
    nbytes = sum(len(x) for part in parts for x in part.constants.values())
    tail = _Tail() if nbytes >= spilling.LARGE_BYTES and platform.arch != "armv7" else None
    is_whole = not drop_in or drop_in.is_whole
    functions = {f"{name}_{x}": y for x, y in FUNCTIONS.items() if is_whole or x in SETTINGS}
    functions |= ENTRY_POINTS[drop_in.runtime] if drop_in else {}
    with scratch_folder() as folder:
        with (folder / "data.bin").open("wb") as data:
            lines = [*tail.DECLARATION] if tail else []
            lines += [x for n, part in enumerate(parts) for x in _contents(n, part, data, tail)]
            lines += _drop_in(name, drop_in, parts, data) if drop_in else []
        lines += _descriptions(parts[0]) if is_whole else []
        (folder / "tables.c").write_text(_source(lines, functions), "ascii")
        for header in ("instance.h", "drop_in.h"):
            (folder / header).write_bytes(toolchain.c_files()[header])
        toolchain.zig(*toolchain.compile_arguments(platform, "tables.c"), folder=folder)
        (folder / "data.bin").unlink()
        own = builds.compiled(
            platform, ["core", "instance", *([drop_in.runtime] if drop_in else [])]
        )
        objects = [*own, *dict.fromkeys(x for part in parts for x in part.objects)]
        terms = f"lib{name}.so", list(functions), bool(drop_in), segments.SCRIPT if tail else ""
        library = toolchain.link_library(platform, objects, folder / "out.o", *terms)
    return [segments.followed_by(library, tail.nbytes), *tail.parts] if tail else [library]


class _Tail:
    """Constants that follow the linked library in its file."""

    DECLARATION = (
        rf'__asm__(".pushsection {segments.SECTION},\"a\"\nweights_: .byte 0\n.popsection");',
        'extern const unsigned char weights_[] __attribute__((visibility("hidden")));',
    )

    def __init__(self) -> None:
        self.parts: list[Bytes] = []
        self.nbytes = 0

    def stored(self, values: Bytes) -> str:
        padding = bytes(-self.nbytes % ALIGNMENT)
        self.parts += [padding, values]
        self.nbytes += len(padding) + len(values)
        return f"weights_ + {self.nbytes - len(values)}"


def _source(tables: Sequence[str], functions: Mapping[str, tuple[str, str, str]]) -> str:
    lines = [
        '#include "drop_in.h"',
        rf'__asm__(".pushsection .rodata\n.balign {ALIGNMENT}\n"',
        r'        "data_: .incbin \"data.bin\"\n.popsection");',
        'extern const unsigned char data_[] __attribute__((visibility("hidden")));',
        *tables,
        *(
            f"{PUBLIC} {result} {name}({taken}) {{ {body} }}"
            for name, (result, taken, body) in functions.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def _stored(data: BinaryIO, values: Bytes | bytearray) -> str:
    """Add bytes to the library's data, and return their address in C."""
    data.write(bytes(-data.tell() % ALIGNMENT))
    address = f"data_ + {data.tell()}"
    data.write(values)
    return address


def _list(items: Iterable[object]) -> str:
    """C has no empty arrays."""
    return f"{{{', '.join([*map(str, items), '0'])}}}"


def _contents(number: int, contents: Contents, data: BinaryIO, tail: _Tail | None) -> list[str]:
    program, encoded = contents.program, Writer()
    put_settings(encoded, contents.settings)
    put_program(encoded, program, contents.settings)
    put_shapes(encoded, program, contents.tensors)
    start = _stored(data, encoded.data)
    store = tail.stored if tail else functools.partial(_stored, data)
    addresses = {name: store(values) for name, values in contents.constants.items()}
    on_cpu = contents.settings.device.cpu is not None
    backend = "cpu_backend" if on_cpu else "opencl_backend"
    entries = [f"__tvm_ffi_{kernel.name}" for kernel in program.kernels if on_cpu]
    constants = _list(addresses.get(buffer.name, 0) for buffer in program.buffers)
    return [
        f"extern const unsigned char {backend}[];",
        *(f"void {entry}(void);" for entry in entries),
        f"static void (*const entries{number}_[])(void) = {_list(entries)};",
        f"static const void *const constants{number}_[] = {constants};",
        f"static const contents contents{number}_ = {{{backend}, {start}, {len(encoded.data)},",
        f"    constants{number}_, entries{number}_, {_weight_range(contents)}}};",
    ]


def _descriptions(contents: Contents) -> list[str]:
    rows = [
        *(_description(x, False, contents) for x in contents.tensors if x.is_given),
        *(_description(x, True, contents) for x in contents.tensors if x.is_result),
    ]
    return [
        f"enum {{ TENSORS_ = {len(rows)} }};",
        "static const description tensors_[] = {",
        *rows,
        "{0}};",
    ]


def _drop_in(
    name: str, tables: DropInTables, parts: Sequence[Contents], data: BinaryIO
) -> list[str]:
    lines, it = ["static const part parts_[] = {"], tables.identity
    for number, (ports, contents) in enumerate(zip(tables.ports, parts, strict=True)):
        kinds = ports.inputs, ports.outputs, ports.states
        lines.append(
            f"{{&contents{number}_, {', '.join(str(len(x)) for x in kinds)}, (const port[]){{"
        )
        for port in (port for kind in kinds for port in kind):
            fixed = 0 if port.fixed is None else _stored(data, port.fixed)
            lines.append(f"{{{_description(port.tensor, False, contents)} {port.index}, {fixed}}},")
        counts = f"{len(ports.nodes)}, {ports.constant_nodes}"
        lines.append(
            f"}}, {counts}, (const int[]){_list(ports.nodes)}, {ports.keeps_variables:d}}},"
        )
    names = ", ".join(map(texts.c_string, (f"lib{name}.so", it.model, it.id)))
    numbers = f"{it.file_bytes}u, {it.file_hash}u, {it.graph_hash}u, {len(parts)}"
    return [*lines, "};", f"static const drop_in drop_in_ = {{{names}, {numbers}, parts_}};"]


def _description(tensor: Buffer, is_output: bool, contents: Contents) -> str:
    scale, zero_point = contents.scales.get(tensor.name, (0.0, 0))
    least = min_shape(tensor, contents.program.dimensions)
    shape, lows = (", ".join(map(str, [*sizes, 0])) for sizes in (tensor.shape, least))
    placed = "{1, 1}, {0, 0}"
    if image := contents.frames.get(tensor.name):
        placed = "{{{}, {}}}, {{{}, {}}}".format(
            *image.frame_placement.scale, *image.frame_placement.offset
        )
    return (
        f"{{{texts.c_string(tensor.name)}, {texts.c_string(tensor.dtype)}, {len(tensor.shape)}, "
        f"(const int64_t[]){{{shape}}}, {tensor.nbytes}u, {is_output:d}, "
        f"(float){float(scale).hex()}, {int(zero_point)}, (const int64_t[]){{{lows}}}, {placed}}},"
    )


def _weight_range(contents: Contents) -> str:
    if not (it := contents.weight_range):
        return "{0}"
    return f"{{{texts.c_string(it.tensor)}, {texts.c_string(it.option)}, {it.least}, {it.most}}}"
