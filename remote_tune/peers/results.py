"""What comparing a model with its own runtime returns."""

from dataclasses import dataclass
from typing import Any

from remote_tune.api.models.results import ModelResult
from remote_tune.cards import Card, Rows
from remote_tune.records.entries import PeerComparison, SideFigures
from remote_tune.records.speedup import Speedup
from remote_tune.tuning.results import device_fields, figure, target_text


@dataclass(frozen=True)
class PeerResult(Card):
    """Our export beside a model's own runtime. `run` is the checked run that came first."""

    run: ModelResult
    comparison: PeerComparison
    values: str  # how both sides' were checked

    @property
    def ours_ms(self) -> float:
        return self.comparison.ours.latency_ms

    @property
    def peer_ms(self) -> float:
        return self.comparison.theirs.latency_ms

    @property
    def speedup(self) -> Speedup:
        return self.comparison.speedup

    @property
    def notes(self) -> list[str]:
        unequal = f"our time includes converting frames, and {self.comparison.title}'s does not"
        return [*self.run.notes, *([unequal] if self.run.model.imported.frames else [])]

    def to_json(self) -> dict[str, Any]:
        it = self.comparison
        return {
            "model": self.run.model.name,
            **device_fields(self.run.target.device),
            "threads": self.run.target.threads,
            **_fields("ours", it.ours),
            "peer": it.peer,
            "peer_version": it.version or None,
            "peer_settings": it.settings,
            **_fields("peer", it.theirs),
            "speedup": it.speedup.to_json(),
            "tuned": it.is_tuned,
            "checked_against": self.run.checked_against,
            "accuracy": self.run.accuracy and self.run.accuracy.to_json(),
            "sizes": self.run.sizes,
            "notes": self.notes,
        }

    def card(self) -> tuple[str, Rows]:
        it, sizes = self.comparison, ", ".join(f"{x} {n}" for x, n in self.run.sizes.items())
        return f"{self.run.model.name} beside {it.title} {it.version}".rstrip(), [
            ("device", target_text(self.run.target)),
            *([("sizes", sizes)] if sizes else []),
            ("ours", f"{_text(it.ours)}; {'tuned' if it.is_tuned else 'default schedules'}"),
            ("theirs", f"{_text(it.theirs)}; {it.settings}"),
            ("result", it.text),
            ("check", self.values),
            *(self.run.accuracy.rows() if self.run.accuracy else []),
            *(("note", note) for note in self.notes),
        ]


def _fields(side: str, figures: SideFigures) -> dict[str, Any]:
    return {
        f"{side}_ms": figure(figures.latency_ms),
        f"{side}_open_ms": figure(figures.open_ms),
        f"{side}_memory_bytes": figures.memory_bytes,
    }


def _text(it: SideFigures) -> str:
    return f"{it.latency_ms:.4g} ms; {it.memory_bytes / 1e6:.0f} MB; opens in {it.open_ms:.1f} ms"
