"""The profiles in `boards/`: what a board would report, for when it is not there to ask."""

import tomllib
from dataclasses import dataclass
from importlib import resources

from remote_tune.protocol import mali
from remote_tune.protocol.devices import Board, CpuInfo, Device, OpenCLInfo
from remote_tune.protocol.errors import UsageError


@dataclass(frozen=True)
class Profile:
    name: str
    description: str
    board: Board
    sources: tuple[str, ...]
    unconfirmed: tuple[str, ...]  # the fields that no source confirms


def profile_names() -> list[str]:
    files = (resources.files("remote_tune") / "boards").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def load_profile(name: str) -> Profile:
    wanted = name.strip().lower().replace("_", "-").replace(" ", "-")
    if wanted not in profile_names():
        raise UsageError(f"no profile is named {name!r}: choose from {', '.join(profile_names())}")
    file = resources.files("remote_tune") / "boards" / f"{wanted}.toml"
    table = tomllib.loads(file.read_text("utf-8"))
    gpu, cpu, memory = table["gpu"], table["cpu"], table["memory_mb"] << 20
    model = mali.identify(gpu["name"], gpu["platform"])
    info = OpenCLInfo(
        platform=gpu["platform"],
        driver=gpu["driver"],
        is_gpu=True,
        compute_units=gpu["compute_units"],
        max_group=gpu["max_group"],
        max_item_sizes=tuple(gpu["max_item_sizes"]),
        local_memory_bytes=gpu["local_memory_kb"] << 10,
        float_lanes=gpu["float_lanes"],
        watchdog_s=model.watchdog_s if model else 0.0,
    )
    dtypes = ("float32", *["float16"] * gpu["float16"], *["float64"] * gpu["float64"])
    devices = [Device(gpu["name"], dtypes, memory, gpu["max_buffer_mb"] << 20, opencl=info)]
    for role, cluster in cpu["clusters"].items():
        cores = CpuInfo(cpu["arch"], role, tuple(cluster["cores"]), tuple(cpu["features"]))
        dtypes = ("float32", "float16", "float64")
        devices.append(Device(cluster["name"], dtypes, memory, memory, cpu=cores))
    sources, unconfirmed = tuple(table["sources"]), tuple(table["unconfirmed"])
    return Profile(wanted, table["description"], Board(tuple(devices)), sources, unconfirmed)
