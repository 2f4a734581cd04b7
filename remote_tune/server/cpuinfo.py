"""The CPU's clusters, read from /proc and /sys."""

import os
import platform
import sys
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from remote_tune.protocol.devices import CpuInfo, Device
from remote_tune.server.sysfs import number, text

# Arm's part numbers, slowest core first, under LLVM's names.
ARM_PARTS = {
    0xC07: "cortex-a7",
    0xC09: "cortex-a9",
    0xD04: "cortex-a35",
    0xD03: "cortex-a53",
    0xD05: "cortex-a55",
    0xD46: "cortex-a510",
    0xD80: "cortex-a520",
    0xC0D: "cortex-a17",  # the RK3288 reports the A12's number
    0xC0E: "cortex-a17",
    0xC0F: "cortex-a15",
    0xD07: "cortex-a57",
    0xD08: "cortex-a72",
    0xD09: "cortex-a73",
    0xD0A: "cortex-a75",
    0xD0B: "cortex-a76",
    0xD0C: "neoverse-n1",
    0xD0D: "cortex-a77",
    0xD41: "cortex-a78",
    0xD47: "cortex-a710",
    0xD4D: "cortex-a715",
    0xD81: "cortex-a720",
    0xD44: "cortex-x1",
}
ARM_LIMITED = "0x41"

# Only these change the generated code, so a kernel update that adds others keeps the records.
FEATURES = {
    "aarch64": {"asimd", "asimdhp", "asimddp"},
    "armv7": {"neon", "vfpv4", "idiva"},
    "x86_64": {"sse4_2", "avx", "avx2", "fma", "f16c", "bmi2", "avx512f", "avx512vl"},
}


def architecture() -> str:
    """That of this process: a 64-bit kernel often runs a 32-bit system."""
    machine = platform.machine().lower()
    if machine.startswith(("arm", "aarch64")):
        return "aarch64" if sys.maxsize > 2**32 else "armv7"
    return machine


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def clusters(root: Path, arch: str, usable: Collection[int]) -> list[Device]:
    """Fastest first. Cores are grouped by model, since their numbering differs by SoC."""
    by_model: dict[str, list[int]] = defaultdict(list)
    features: set[str] | None = None
    for block in text(root / "proc/cpuinfo").split("\n\n"):
        pairs = (line.partition(":") for line in block.splitlines())
        fields = {name.strip(): value.strip() for name, _, value in pairs}
        if fields.get("processor", "").isdigit() and int(fields["processor"]) in usable:
            by_model[_model(fields, arch)].append(int(fields["processor"]))
        if listed := fields.get("Features", fields.get("flags")):
            features = set(listed.split()) & (set(listed.split()) if features is None else features)
    features = features or set()
    if arch == "armv7" and "asimd" in features:  # a 64-bit kernel's name for all three
        features |= FEATURES[arch]
    known = tuple(sorted(features & FEATURES.get(arch, set())))
    by_model = by_model or {arch: sorted(usable)}

    def speed(model: str) -> tuple[float, int, float]:
        folders = [root / f"sys/devices/system/cpu/cpu{core}" for core in by_model[model]]
        models = list(ARM_PARTS.values())
        return (
            max(number(folder / "cpu_capacity") for folder in folders),
            models.index(model) if model in models else len(models),
            max(number(folder / "cpufreq/cpuinfo_max_freq") for folder in folders),
        )

    ranked = sorted(by_model, key=speed, reverse=True)
    roles = ["big", *["mid"] * (len(ranked) - 2), "little"]
    memory = memory_bytes()
    largest = memory if arch != "armv7" else min(memory, 1 << 30)
    half = ["float16"] if arch != "armv7" or "vfpv4" in known else []
    dtypes = ("float32", *half, "float64")
    return [
        Device(model, dtypes, memory, largest, cpu=CpuInfo(arch, role, (*by_model[model],), known))
        for model, role in zip(ranked, roles, strict=False)
    ]


def _model(fields: dict[str, str], arch: str) -> str:
    if "CPU part" not in fields:
        return fields.get("model name", arch) if arch == "x86_64" else arch
    implementer, part = fields.get("CPU implementer"), int(fields["CPU part"], 16)
    name = ARM_PARTS.get(part) if implementer == ARM_LIMITED else None
    return name or f"arm-{implementer}-{part:#x}"
