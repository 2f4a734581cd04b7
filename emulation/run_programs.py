"""Run exported OpenCL programs on buffers of exactly their size, for Oclgrind to watch.

oclgrind --data-races --uniform-writes python emulation/run_programs.py FOLDER...
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl


def allocate(context, buffer):
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    ones = np.ones(buffer["shape"] or 1, buffer["dtype"])
    if buffer.get("storage") != "image":
        return cl.Buffer(context, flags, hostbuf=ones)
    texel = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    return cl.create_image(context, flags, texel, ones.shape[1::-1], hostbuf=ones)


def run(queue, folder):
    manifest = json.loads((folder / "program.json").read_text())
    # Optimised, `n % 4` can become a switch on two bits, where Oclgrind takes a wrong case.
    program = cl.Program(queue.context, (folder / "kernels.cl").read_text())
    program.build("-cl-opt-disable")
    buffers = {b["name"]: allocate(queue.context, b) for b in manifest["buffers"]}
    for launch in manifest["launches"]:
        arguments = (buffers[name] for name in launch["args"])
        cl.Kernel(program, launch["kernel"])(queue, launch["global"], launch["local"], *arguments)
        queue.finish()


if __name__ == "__main__":
    commands = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    for path in sys.argv[1:]:
        run(commands, Path(path))
        print("ran", path, "on", commands.device.name, flush=True)
