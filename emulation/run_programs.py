"""Run exported OpenCL programs on buffers of exactly their size, for Oclgrind to watch.

oclgrind --data-races --uniform-writes python emulation/run_programs.py FOLDER...
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyopencl as cl


def run(queue, folder):
    manifest = json.loads((folder / "program.json").read_text())
    program = cl.Program(queue.context, (folder / "kernels.cl").read_text()).build()
    flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
    buffers = {
        b["name"]: cl.Buffer(queue.context, flags, hostbuf=np.ones(b["shape"] or 1, b["dtype"]))
        for b in manifest["buffers"]
    }
    for launch in manifest["launches"]:
        arguments = (buffers[name] for name in launch["args"])
        cl.Kernel(program, launch["kernel"])(queue, launch["global"], launch["local"], *arguments)
        queue.finish()


if __name__ == "__main__":
    commands = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    for path in sys.argv[1:]:
        run(commands, Path(path))
        print("ran", path, "on", commands.device.name, flush=True)
