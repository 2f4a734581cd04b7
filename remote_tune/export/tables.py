"""A Program as C: the tables that the library runs, its header, and an example."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

from remote_tune.program import geometry
from remote_tune.program.geometry import SLOWEST_OPERATIONS_PER_S
from remote_tune.program.program import Buffer, Launch, Program
from remote_tune.schedules.limits import Target

C_TYPES = {"float16": "uint16_t", "float32": "float", "float64": "double", "bool": "uint8_t"}
PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 _.,:=+-")

HEADER = """\
/* Written by remote-tune. Tensors are dense, in C order, and are copied in and out.
 *
{tensors}
 *
 * A function that returns int gives 0, or an error that {name}_error() describes.
 * Use an instance from one thread at a time.
 */
#ifndef {guard}
#define {guard}

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name} {name};

int {name}_open({name} **out);
int {name}_set_input({name} *, const char *name, const void *data); /* a constant is packed here */
int {name}_run({name} *); /* returns when the result is ready */
int {name}_get_output({name} *, const char *name, void *data);
const char *{name}_device({name} *);
const char *{name}_error(void);
void {name}_close({name} *);

#ifdef __cplusplus
}}
#endif

#endif
"""

EXAMPLE = """\
/* Build: {build}
 * Run:   ./{prefix}example [FILE...]
 * Each FILE holds one input's raw bytes, in the order below. Inputs without one are zero.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"

static void check(int status) {{
    if (!status) return;
    fprintf(stderr, "%s\\n", {name}_error());
    exit(1);
}}

static void *load(const char *path, size_t bytes) {{
    void *data = calloc(bytes, 1);
    FILE *file = path ? fopen(path, "rb") : NULL;
    if (!data || (path && (!file || !fread(data, bytes, 1, file)))) {{
        fprintf(stderr, "cannot load %zu bytes from %s\\n", bytes, path ? path : "memory");
        exit(1);
    }}
    if (file) fclose(file);
    return data;
}}

int main(int argc, char **argv) {{
    {name} *instance_;
    void *data_;
    check({name}_open(&instance_));
{inputs}
    check({name}_run(instance_));
{outputs}
    {name}_close(instance_);
    return 0;
}}
"""
EXAMPLE_INPUT = """\
    data_ = load(argc > {position} ? argv[{position}] : NULL, {nbytes});
    check({name}_set_input(instance_, {tensor}, data_));
    free(data_);"""
EXAMPLE_OUTPUT = """\
    check({name}_get_output(instance_, {tensor}, data_ = load(NULL, {nbytes})));
    printf("%s:", {tensor});
    for (int i = 0; i < {shown}; i++) printf(" %g", (double)(({c_type} *)data_)[i]);
    printf("\\n");
    free(data_);"""


def c_string(text: str | bytes) -> str:
    """A literal that is safe in a comment too."""
    data = text.encode() if isinstance(text, str) else text
    return '"' + "".join(chr(byte) if byte in PLAIN else f"\\{byte:03o}" for byte in data) + '"'


def build_line(name: str, prefix: str) -> str:
    return f"cc {prefix}example.c -L. -l{name} -Wl,-rpath,'$ORIGIN' -o {prefix}example"


def header(name: str, tensors: Sequence[Buffer]) -> str:
    lines = (f" *   {t.role:9}{c_string(t.name)}  {t.dtype} {list(t.shape)}" for t in tensors)
    return HEADER.format(name=name, guard=f"REMOTE_TUNE_{name}_H", tensors="\n".join(lines))


def example(name: str, prefix: str, tensors: Sequence[Buffer]) -> str:
    def lines(template: str, chosen: Iterable[Buffer]) -> str:
        return "\n".join(
            template.format(
                name=name,
                position=position,
                tensor=c_string(tensor.name),
                nbytes=tensor.nbytes,
                shown=min(tensor.size, 10),
                c_type=C_TYPES.get(tensor.dtype, f"{tensor.dtype}_t"),
            )
            for position, tensor in enumerate(chosen, 1)
        )

    inputs = lines(EXAMPLE_INPUT, (tensor for tensor in tensors if tensor.is_given))
    outputs = lines(EXAMPLE_OUTPUT, (tensor for tensor in tensors if tensor.is_result))
    build = build_line(name, prefix)
    return EXAMPLE.format(name=name, prefix=prefix, build=build, inputs=inputs, outputs=outputs)


def _list(numbers: Iterable[int]) -> str:
    return "{" + ", ".join(map(str, numbers)) + "}"


def _boxes(launch: Launch, watchdog_s: float) -> Iterator[tuple[geometry.Size, geometry.Size]]:
    """Slices that would beat the watchdog even at the rate of an unscheduled kernel."""
    groups = geometry.group_count(launch.global_size, launch.local_size)
    share = watchdog_s * SLOWEST_OPERATIONS_PER_S / launch.operations if launch.operations else 0
    most = max(1, int(groups * share)) if 0 < share < 1 else groups
    return geometry.slices(launch.global_size, launch.local_size, most)


def tables(
    program: Program, target: Target, cores: Sequence[int], constants: Mapping[str, bytes]
) -> tuple[str, dict[str, bytes]]:
    """The C source, and the files that it includes. They are named by content."""
    device, files, lines = target.device, {}, ['#include "library.h"']

    def embedded(data: bytes) -> str:
        symbol = f"data_{hashlib.sha256(data).hexdigest()[:32]}"
        if symbol not in files:
            files[symbol] = data
            lines.append(
                f'__asm__(".pushsection .rodata\\n.balign 16\\n{symbol}: .incbin \\"{symbol}\\"\\n'
                f'.popsection"); '
                f'extern const char {symbol}[] __attribute__((visibility("hidden")));'
            )
        return symbol

    buffers, launches = [], []
    for buffer in program.buffers:
        data = buffer.value or constants.get(buffer.name)
        value = embedded(data) if data else "0"
        buffers.append(f"{{{c_string(buffer.name)}, {buffer.nbytes}, {buffer.role.name}, {value}}}")
    if device.cpu:
        lines += [f"void __tvm_ffi_{kernel.name}(void);" for kernel in program.kernels]
    numbers = {buffer.name: number for number, buffer in enumerate(program.buffers)}
    for launch in program.launches:
        entry = f"__tvm_ffi_{launch.kernel}" if device.cpu else "0"
        arguments = _list([*(numbers[name] for name in launch.args), 0])
        for offset, size in _boxes(launch, device.opencl.watchdog_s if device.opencl else 0):
            local = (*launch.local_size, 1, 1, 1)[:3]
            launches.append(
                f"{{{c_string(launch.kernel)}, {entry}, {launch.setup:d}, {launch.flexible:d}, "
                f"{len(launch.args)}, (const int[]){arguments}, {len(size)}, "
                f"{_list(offset or [0])}, {_list(size or [1])}, {_list(local)}}}"
            )
    source = embedded(program.source.encode() + b"\0")
    wants_gpu = bool(device.opencl and device.opencl.is_gpu)
    lines += [
        "static const buffer_spec buffers[] = {" + ",\n".join(buffers) + "};",
        "static const launch_spec launches[] = {" + ",\n".join(launches) + "};",
        f"const program_spec program = {{{len(buffers)}, {len(launches)}, buffers, launches, "
        f"{target.threads}, {len(cores)}, (const int[]){_list([*cores, 0])}, {source}, "
        f"{c_string(device.name)}, {wants_gpu:d}}};",
    ]
    return "\n".join(lines) + "\n", files
