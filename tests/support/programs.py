"""Small Programs written by hand, well-behaved and otherwise."""

import tempfile
from pathlib import Path

import numpy as np

from remote_tune import Buffer, Kernel, Launch, Program, Role
from remote_tune.program.program import Storage
from remote_tune.runtime import toolchain
from remote_tune.runtime.platforms import Platform
from remote_tune.server.shells.local import architecture

SIZE = 1024
X = np.arange(SIZE, dtype=np.float32)
BUFFERS = (
    Buffer("x", "float32", (SIZE,), Role.INPUT),
    Buffer("y", "float32", (SIZE,), Role.OUTPUT),
)

DOUBLE = "y[i] = 2 * x[i];"
# Two threads' worth of accumulators on a Midgard: its limit falls to 64.
HEAVY = """float4 sums[8];
    for (int j = 0; j < 8; j++) sums[j] = x[i] * (float)(j < 2);
    y[i] = sums[0].x + sums[1].y + sums[7].z;"""
CRASH = "*(volatile __global float *)(size_t)(x[0] + 8) = 1;"
HANG = "while (((volatile __global float *)x)[0] == 0) y[i] = 1;"


def opencl_program(body, local=16, **launch):
    source = f"""__kernel void k(__global float *x, __global float *y) {{
    int i = get_global_id(0);
    {body}
}}"""
    return Program(
        BUFFERS, (Kernel("k", source),), (Launch("k", ("x", "y"), (SIZE,), (local,), **launch),)
    )


IMAGE_SOURCE = """#define AT int2 at = (int2)(get_global_id(0), get_global_id(1))
__constant sampler_t exact = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
__kernel void put(__global float4 *x, __write_only image2d_t t) {
    AT;
    write_imagef(t, at, x[at.y * 32 + at.x]);
}
__kernel void add(__read_only image2d_t t, __read_only image2d_t w, __global float4 *y) {
    AT;
    y[at.y * 32 + at.x] = read_imagef(t, exact, at) + read_imagef(w, exact, at);
}"""


def image_program(dtype, source=IMAGE_SOURCE):
    """y is x + w, by way of two images."""
    roles = {"w": Role.CONSTANT, "t": Role.SCRATCH}
    images = (
        Buffer(n, dtype, (8, 32, 4), role, storage=Storage.IMAGE) for n, role in roles.items()
    )
    calls = {"put": ("x", "t"), "add": ("t", "w", "y")}
    launches = tuple(Launch(name, args, (32, 8), (4, 2)) for name, args in calls.items())
    return Program((*BUFFERS, *images), tuple(Kernel(name, source) for name in calls), launches)


def cpu_program(body="", arch=None):
    """Doubles x after running some C."""
    platform = Platform(arch or architecture())
    source = f"""#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
typedef struct {{ int type, padding; union {{ long long wide; float **tensor; }}; }} any;
int __tvm_ffi_k(void *self, any *args) {{
    float *x = *args[0].tensor, *y = *args[1].tensor;
    for (int i = 0; i < {SIZE}; i++) y[i] = 2 * x[i];
    {body}
    return 0;
}}"""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "k.c").write_text(source)
        flags = (*toolchain.C_TARGETS[platform], "-O1", "-fPIC", "-fno-stack-protector")
        toolchain.zig("cc", *flags, "-c", "k.c", "-o", "k.o", folder=folder)
        library = toolchain.link(platform, [(folder / "k.o").read_bytes()])
    return Program(BUFFERS, (Kernel("k"),), (Launch("k", ("x", "y")),), library)


def gated_program(folder):
    """Adds a byte to folder/started each time it is loaded, then waits for folder/go."""
    return cpu_program(
        f"""static int runs;
    if (!runs++) write(open("{folder}/started", O_WRONLY | O_CREAT | O_APPEND, 0600), "x", 1);
    while (access("{folder}/go", F_OK)) usleep(5000);"""
    )


def doubles(session, program, **options):
    return session.execute(program, {"x": X}, {"y": 2 * X}, **options)
