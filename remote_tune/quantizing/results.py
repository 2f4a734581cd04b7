"""What quantising a model returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from remote_tune.cards import Card, Rows, counted
from remote_tune.checking.accuracy import Accuracy, percent
from remote_tune.errors import option
from remote_tune.schedules.limits import Target
from remote_tune.tuning.results import device_fields, figure, target_text

NAMES_SHOWN = 4


@dataclass(frozen=True)
class Float16Advice:
    is_better: bool | None  # than the plan, or with none than float32. None if its error is unknown
    reason: str
    speedup: float | None = None  # over float32
    error: float | None = None

    def __str__(self) -> str:
        verdict = {True: "would do better", False: "would not do better", None: "may do better"}
        return f"{option('dtype', 'float16')} {verdict[self.is_better]}: {self.reason}"


@dataclass(frozen=True)
class QuantizeResult(Card):
    """A file that was written. Its times are with default schedules, or None if estimated."""

    path: Path
    target: Target
    int8_layers: tuple[str, ...]
    float_layers: tuple[str, ...]
    accuracy: Accuracy  # on the held-out samples
    max_error: float
    speedup: float  # over the float model
    latency_ms: float | None
    float_ms: float | None
    float16: Float16Advice
    notes: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        return self.accuracy.error

    def to_json(self) -> dict[str, Any]:
        return {
            "output": str(self.path),
            **device_fields(self.target.device),
            "threads": self.target.threads,
            **self.accuracy.to_json(),
            "max_error": self.max_error,
            "int8_layers": list(self.int8_layers),
            "float_layers": list(self.float_layers),
            "speedup": figure(self.speedup),
            "latency_ms": figure(self.latency_ms),
            "float_ms": figure(self.float_ms),
            "float16": vars(self.float16),
            "notes": list(self.notes),
        }

    def card(self) -> tuple[str, Rows]:
        count, kept = len(self.int8_layers), self.float_layers
        layers = f"{count} of {counted(count + len(kept), 'product')} in int8"
        more = f" and {len(kept) - NAMES_SHOWN} more" if kept[NAMES_SHOWN:] else ""
        layers += f"; in float, {', '.join(map(repr, kept[:NAMES_SHOWN]))}{more}" if kept else ""
        how = "estimated from the profile, and not timed"
        if self.latency_ms and self.float_ms:
            how = f"{self.latency_ms:.4g} ms against {self.float_ms:.4g} ms"
        return f"wrote {self.path}, within {percent(self.max_error)} of the float model", [
            ("device", target_text(self.target)),
            ("layers", layers),
            ("speed", f"{self.speedup:.2f} times float32's: {how}"),
            *self.accuracy.rows("held-out "),
            ("float16", str(self.float16)),
            *(("note", note) for note in self.notes),
        ]
