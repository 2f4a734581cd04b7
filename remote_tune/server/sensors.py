"""Clocks, governors and temperatures."""

import contextlib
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


def read(root: Path, device: Device) -> Sensors:
    on_gpu = device.opencl is not None and device.opencl.is_gpu and not device.simulated
    if on_gpu:
        clocks, words = gpu_clocks(root), ["gpu", "mali"]
    else:
        clocks = cpu_clocks(root, device.cpu.cores[0] if device.cpu else None)
        words = ["cpu", "core", "processor"]
    thermal = root / "sys/class/thermal"
    zones = list(thermal.glob("thermal_zone*"))
    own = [zone for zone in zones if any(word in text(zone / "type").lower() for word in words)]
    # The kernel throttles through cooling devices; a fan is one too, and slows nothing.
    brakes = ("devfreq", "gpu", "mali") if on_gpu else ("cpufreq",)
    throttled = any(
        number(cooler / "cur_state") > 0 and any(b in text(cooler / "type") for b in brakes)
        for cooler in thermal.glob("cooling_device*")
    )
    return Sensors(
        clock_mhz=number(clocks[0].frequency) / clocks[0].per_mhz if clocks else 0.0,
        governor=text(clocks[0].governor) if clocks else "",
        temperature_c=max((number(zone / "temp") / 1e3 for zone in own or zones), default=0.0),
        throttled=throttled,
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
