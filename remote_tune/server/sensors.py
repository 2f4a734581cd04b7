"""Clocks, governors and temperatures."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from remote_tune.protocol.devices import Device
from remote_tune.protocol.errors import Error
from remote_tune.protocol.trial import Sensors
from remote_tune.server.sysfs import number, text

PERFORMANCE = "performance"


@dataclass(frozen=True)
class Clock:
    """The files of one cpufreq policy or devfreq node."""

    frequency: Path
    per_mhz: float
    governor: Path
    choices: Path


def gpu_clocks(root: Path) -> list[Clock]:
    return [
        Clock(node / "cur_freq", 1e6, node / "governor", node / "available_governors")
        for node in sorted(root.glob("sys/class/devfreq/*"))
        if "gpu" in node.name or "mali" in node.name
    ]


def cpu_clocks(root: Path, core: int | None = None) -> list[Clock]:
    pattern = f"sys/devices/system/cpu/cpu{'[0-9]*' if core is None else core}/cpufreq"
    return [
        Clock(
            policy / "scaling_cur_freq",
            1e3,
            policy / "scaling_governor",
            policy / "scaling_available_governors",
        )
        for policy in sorted({folder.resolve() for folder in root.glob(pattern)})
    ]


def _on_gpu(device: Device) -> bool:
    return device.opencl is not None and device.opencl.is_gpu and not device.simulated


@functools.cache
def _files(root: Path, device: Device) -> tuple[list[Clock], list[Path], list[Path]]:
    """A device's clocks, temperatures and brakes. Finding them costs far more than reading them."""
    if _on_gpu(device):
        clocks, words, brakes = gpu_clocks(root), ["gpu", "mali"], ["devfreq", "gpu", "mali"]
    else:
        clocks = cpu_clocks(root, device.cpu.cores[0] if device.cpu else None)
        words, brakes = ["cpu", "core", "processor"], ["cpufreq"]

    def of_type(pattern: str, kinds: list[str]) -> list[Path]:
        folders = sorted((root / "sys/class/thermal").glob(pattern))
        return [f for f in folders if any(kind in text(f / "type").lower() for kind in kinds)]

    zones = of_type("thermal_zone*", words) or of_type("thermal_zone*", [""])
    # The kernel throttles through cooling devices; a fan is one too, and slows nothing.
    coolers = of_type("cooling_device*", brakes)
    return clocks, [zone / "temp" for zone in zones], [cooler / "cur_state" for cooler in coolers]


def read(root: Path, device: Device) -> Sensors:
    clocks, temperatures, brakes = _files(root, device)
    return Sensors(
        clock_mhz=number(clocks[0].frequency) / clocks[0].per_mhz if clocks else 0.0,
        governor=text(clocks[0].governor) if clocks else "",
        temperature_c=max(map(number, temperatures), default=0.0) / 1e3,
        throttled=any(map(number, brakes)),
    )


@contextlib.contextmanager
def locked_clocks(root: Path) -> Iterator[list[str]]:
    """Hold every clock at its top speed, then restore it. Yields notes on those that cannot be."""
    clocks = gpu_clocks(root) + cpu_clocks(root)
    notes = [] if clocks else ["this machine has no clock governors to lock"]
    with contextlib.ExitStack() as restore:
        for clock in clocks:
            floor, ceiling = (clock.governor.with_name(name) for name in ("min_freq", "max_freq"))
            if PERFORMANCE in text(clock.choices).split():
                _hold(restore, clock.governor, PERFORMANCE)
            elif text(floor) and text(ceiling):  # the RK3288's GPU has no such governor
                _hold(restore, floor, text(ceiling))
            else:
                notes.append(f"{clock.governor.parent} offers no {PERFORMANCE} governor")
        yield notes


def _hold(restore: contextlib.ExitStack, path: Path, value: str) -> None:
    before = text(path)
    try:
        path.write_text(value)
    except OSError as error:
        raise Error(f"--lock-clocks cannot write {path} ({error.strerror}): run as root") from None
    restore.callback(path.write_text, before)
