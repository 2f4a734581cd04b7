"""What the records hold. `schema.sql` has the same, as tables."""

import json
import statistics
import time
from dataclasses import dataclass, field

from remote_tune.devices.device import Device
from remote_tune.program.trial import Measurement, Sensors
from remote_tune.search.space import Config


@dataclass(frozen=True)
class Study:
    id: int
    workload: str
    device: Device
    threads: int
    max_group: int = 0
    max_outputs: int = 0


@dataclass(frozen=True)
class Record:
    template: str
    revision: int
    config: Config
    measurement: Measurement
    group_limit: int = 0
    program: str = ""
    board: str = ""
    sensors: Sensors = field(default_factory=Sensors)
    work_group: int = 0
    outputs: int = 0
    recorded_at: float = field(default_factory=time.time)

    @property
    def key(self) -> tuple[str, int, str]:
        return self.template, self.revision, json.dumps(self.config, sort_keys=True)


@dataclass(frozen=True)
class Winner:
    """A study's last re-measurement."""

    record: Record
    samples_ms: tuple[float, ...]
    default_samples_ms: tuple[float, ...]
    schedule: str
    source: str
    newest_trial: int

    @property
    def latency_ms(self) -> float:
        return statistics.median(self.samples_ms)


@dataclass(frozen=True)
class ModelRun:
    latency_ms: float
    layers: tuple[tuple[str, float, str], ...]  # its name, its ms alone, and its kind of schedule
    recorded_at: float = field(default_factory=time.time)
