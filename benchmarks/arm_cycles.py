"""ARM code with no ARM: count what one inference executes under qemu, and price it with llvm-mca.

Instructions are exact. Cycles are a model, never a timing: each block is priced as a loop on that
core's pipeline. Every load hits the first cache, unless `arm_memory.py` adds the rest. LLVM's A53
and A55 overprice XNNPACK's hand-scheduled loads, so compare cycles on the A72 and A76 only.

It needs Debian's qemu-user, llvm-19 and cc, and the emulated arm64 board (`make emulation`).
"""

import hashlib
import importlib.metadata
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import conversions, zoo

HERE = Path(__file__).parent
SYSROOT = HERE.parent / ".emulation" / "arm64" / "root"
PEERS = [
    f"{x}=={importlib.metadata.version(x)}" for x in ("onnxruntime", "ai-edge-litert", "numpy")
]
NCNN = conversions.PACKAGES[0]
ARMV8 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
ARMV82 = f"{ARMV8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
PRICED_SHARE = 0.995  # of the instructions; the rest are taken at the same mean price
TURNS = 50
UNPRICED = re.compile(r"(bl|blr|br|ret|svc|hint|bti|paci\w+|auti\w+)\b")
# arm_plugin.c counts between the two system calls.
GUEST = """
import ctypes, importlib, os, sys
run, mark = importlib.import_module(sys.argv[1]).start(*sys.argv[2:]), ctypes.CDLL(None).syscall
mark(500, 0); run(); mark(500, 1)
os._exit(0)  # ncnn frees its pools before its net
"""


@dataclass(frozen=True)
class Core:
    part: int
    features: str
    qemu: str  # its nearest core
    llvm: str  # its nearest pipeline
    profile: str
    device: str


CORES = {
    "a76": Core(0xD0B, ARMV82, "cortex-a76", "neoverse-n1", "rk3588", "cpu:big"),
    "a72": Core(0xD08, ARMV8, "cortex-a72", "cortex-a72", "rk3399", "cpu:big"),
    "a55": Core(0xD05, ARMV82, "cortex-a76", "cortex-a55", "rk3588", "cpu:little"),
    "a53": Core(0xD03, ARMV8, "cortex-a53", "cortex-a53", "rk3399", "cpu:little"),
}


@dataclass(frozen=True)
class Count:
    instructions: int
    cycles: float
    blocks: list  # the cycles, runs and lines of each, dearest first
    outputs: dict
    windows: np.ndarray  # what it asked of the caches, if they were there

    def cycles_with(self, memory):
        return memory.cycles(self.windows, self.cycles)

    def hottest(self, number):
        for cycles, runs, lines in self.blocks[:number]:
            yield f"// {cycles / self.cycles:.0%} of the cycles, {cycles / runs:.1f} a turn"
            yield from lines


def count(path, core, terms, memory=None, module="contestant"):
    """Of an exported library or a model's file, on one thread. `terms` are for the module."""
    l3_kb, tools = memory and memory.l3_kb, (HERE / x for x in ("arm_plugin.c", "arm_caches.h"))
    key = hashlib.sha256(repr((core, PEERS, NCNN, l3_kb, terms[1])).encode())
    for file in (path, *tools, *path.parent.glob(f"{path.stem}.bin")):
        key.update(file.read_bytes())
    for values in terms[0].values():
        key.update(values.tobytes())
    saved = zoo.FOLDER / "counts" / key.hexdigest()
    if not saved.exists():
        saved.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=saved.parent) as scratch:
            blocks, *rest = _emulate(module, path, core, terms, l3_kb, Path(scratch))
            (draft := Path(scratch, "count")).write_bytes(
                pickle.dumps(Count(*_price(blocks, core), *rest))
            )
            draft.rename(saved)
    return pickle.loads(saved.read_bytes())


def _peers():
    if not (folder := zoo.FOLDER / "-".join(["arm64", NCNN, *PEERS])).exists():
        with tempfile.TemporaryDirectory(dir=zoo.FOLDER) as scratch:
            machine = [f"--platform=manylinux{name}_aarch64" for name in ("_2_28", "_2_27", "2014")]
            machine += ["--only-binary=:all:", "--python-version=3.11", "--no-warn-conflicts"]
            pip = sys.executable, "-m", "pip", "install", "--quiet", "--target", f"{scratch}/peers"
            subprocess.run([*pip, *machine, *PEERS], check=True)
            subprocess.run([*pip, *machine, "--no-deps", NCNN], check=True)
            Path(scratch, "peers").rename(folder)
    return folder


def _emulate(module, path, core, terms, l3_kb, scratch):
    """The peers choose their micro-kernels by /proc/cpuinfo, so the guest sees that core's."""
    if not SYSROOT.exists():
        sys.exit("there is no emulated board: run `make emulation`")
    (root := scratch / "root").joinpath("proc").mkdir(parents=True)
    for name in ("usr", "lib", "etc"):
        (root / name).symlink_to(SYSROOT.resolve() / name)
    facts = f"Features\t: {core.features}\nCPU implementer\t: 0x41\nCPU architecture: 8\n"
    facts += f"CPU variant\t: 0x1\nCPU part\t: {core.part:#x}\nCPU revision\t: 0\n\n"
    processors = (f"processor\t: {n}\n{facts}" for n in range(os.cpu_count()))
    (root / "proc" / "cpuinfo").write_text("".join(processors))
    plugin, source, target, counts = (scratch / x for x in ("plugin.so", "in", "out", "counts"))
    source.write_bytes(pickle.dumps(terms))
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", HERE / "arm_plugin.c", "-o", plugin], check=True
    )
    qemu = "qemu-aarch64", "-cpu", core.qemu, "-L", root, "-plugin", plugin
    variables = {
        "PATH": os.environ["PATH"],
        "PYTHONHOME": f"{root}/usr",
        "PYTHONPATH": f"{_peers()}:{HERE.absolute()}",
        "OPENBLAS_NUM_THREADS": "1",
        "BLOCK_COUNTS": str(counts),
        "WINDOWS": str(windows := scratch / "windows"),
    } | ({"L3_KB": str(l3_kb)} if l3_kb else {})
    windows.touch()
    guest = root / "usr/bin/python3", "-c", GUEST, module, path.absolute(), "1", source, target
    done = subprocess.run([*qemu, *guest], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{path.name} ended with {done.returncode}: {done.stderr}"
    blocks = Counter()
    for runs, *words in map(str.split, counts.read_text().strip().splitlines()):
        blocks[tuple(words)] += int(runs)
    return blocks, pickle.loads(target.read_bytes()), np.fromfile(windows, "u4").reshape(-1, 7)


def _tool(name, *arguments, text):
    done = subprocess.run([name, *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _disassemble(words):
    text = "\n".join(" ".join(f"0x{x:02x}" for x in bytes.fromhex(word)[::-1]) for word in words)
    options = "--disassemble", "--show-encoding", "-triple=aarch64", "-mattr=+all"
    found = re.findall(r"(.*?)// encoding: \[(.*)\]", _tool("llvm-mc-19", *options, text=text))
    return {
        "".join(byte[2:] for byte in encoding.split(",")[::-1]): " ".join(line.split())
        for line, encoding in found
    }


def _price(blocks, core):
    total, priced, dear = sum(runs * len(words) for words, runs in blocks.items()), 0, []
    for words, runs in sorted(blocks.items(), key=lambda item: -item[1] * len(item[0])):
        if priced < PRICED_SHARE * total:
            priced += runs * len(words)
            dear.append(words)
    meanings = _disassemble({word for words in dear for word in words})
    listings = [[meanings.get(word, "nop") for word in words] for words in dear]
    regions = (
        "\n".join([f"# LLVM-MCA-BEGIN {n}", *(_priceable(lines)), "# LLVM-MCA-END\n"])
        for n, lines in enumerate(listings)
    )
    options = "-mtriple=aarch64", f"-mcpu={core.llvm}", f"-iterations={TURNS}", "-all-views=false"
    options += "-summary-view", "-skip-unsupported-instructions=any"
    report = _tool("llvm-mca-19", *options, text="".join(regions))
    turns = dict(re.findall(r"(?s)Code Region - (\d+)\n.*?Total Cycles:\s+(\d+)", report))
    known = [(n, words) for n, words in enumerate(dear) if str(n) in turns]
    rows = [(blocks[x] * int(turns[str(n)]) / TURNS, blocks[x], listings[n]) for n, x in known]
    priced = sum(blocks[words] * len(words) for _, words in known)
    unknown = [lines for n, lines in enumerate(listings) if str(n) not in turns]
    assert priced > (PRICED_SHARE - 0.005) * total, f"llvm-mca-19 did not price {unknown}"
    return total, sum(row[0] for row in rows) * total / priced, sorted(rows)[::-1]


def _priceable(lines):
    return [line for line in lines if not UNPRICED.match(line)] or ["nop"]
