"""The CPU's clusters, read from /proc and /sys."""

from collections import defaultdict
from collections.abc import Mapping

from remote_tune.devices import cores
from remote_tune.devices.device import CpuInfo, Device, with_roles
from remote_tune.server.shells import Shell, System

CPUS = "sys/devices/system/cpu"
FILES = ("proc/cpuinfo", f"{CPUS}/cpu[0-9]*/cpu_capacity", f"{CPUS}/cpu*/cpufreq/cpuinfo_max_freq")


def number(text: str | None) -> float:
    """From one of the kernel's files, any of which a board may lack."""
    try:
        return float(text or 0)
    except ValueError:
        return 0.0


def clusters(shell: Shell) -> list[Device]:
    return clusters_in(shell.read(FILES), shell.system)


def clusters_in(files: Mapping[str, str], system: System) -> list[Device]:
    """Cores are grouped by model, since their numbering differs by SoC."""
    arch, by_model = system.arch, defaultdict[str, list[int]](list)
    shared: set[str] | None = None
    for block in files.get("proc/cpuinfo", "").split("\n\n"):
        pairs = (line.partition(":") for line in block.splitlines())
        fields = {name.strip(): value.strip() for name, _, value in pairs}
        if fields.get("processor", "").isdigit() and int(fields["processor"]) in system.cores:
            by_model[_model(fields, arch)].append(int(fields["processor"]))
        if listed := fields.get("Features", fields.get("flags")):
            shared = set(listed.split()) & (set(listed.split()) if shared is None else shared)
    shared = shared or set()
    if arch == "armv7" and "asimd" in shared:  # a 64-bit kernel's name for all three
        shared |= cores.FEATURES[arch].keys()
    features, extensions = cores.split_features(arch, shared)
    groups = dict(by_model) or {arch: sorted(system.cores)}

    def speed(model: str) -> tuple[float, int, float]:
        def greatest(name: str) -> float:
            return max(number(files.get(f"{CPUS}/cpu{core}/{name}")) for core in groups[model])

        rank = cores.speed_rank(model)
        return greatest("cpu_capacity"), rank, greatest("cpufreq/cpuinfo_max_freq")

    def device(model: str) -> Device:
        memory, os = system.memory_bytes, "android" if system.os == "android" else ""
        largest = memory if arch != "armv7" else min(memory, 1 << 30)
        half = ["float16"] if arch != "armv7" or "vfpv4" in features else []
        info = CpuInfo(arch, "", (*groups[model],), features, os, extensions)
        return Device(model, ("float32", *half, "float64"), memory, largest, cpu=info)

    return with_roles([device(model) for model in sorted(groups, key=speed, reverse=True)])


def _model(fields: dict[str, str], arch: str) -> str:
    if "CPU part" not in fields:
        return fields.get("model name", arch) if arch == "x86_64" else arch
    implementer, part = (
        int(fields.get(f"CPU {name}", "0"), 16) for name in ("implementer", "part")
    )
    return cores.with_names(cores.numbered(implementer, part))
