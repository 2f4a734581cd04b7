"""What running a model returns."""

import math
from dataclasses import dataclass, field
from typing import Any

from remote_tune.cards import Card, Rows, counted, html_table, printable
from remote_tune.checking.accuracy import Accuracy
from remote_tune.checking.verdict import Verdict
from remote_tune.errors import option
from remote_tune.graph.model import Model
from remote_tune.lowering.arithmetic import notes_on
from remote_tune.schedules.limits import Target
from remote_tune.tuning.results import device_fields, figure, target_text
from remote_tune.workloads.base import Array

LAYERS_SHOWN = 10
NAME_WIDTH = 36
TINY_MS = 0.1  # a model with no slower layer gets more decimals


@dataclass(frozen=True)
class LayerTime:
    layer: str  # what it computes
    time_ms: float  # timed alone
    share: float
    schedule: str  # tuned, default or generic
    name: str = ""  # the model's own, of its main operator
    operators: tuple[str, ...] = ()  # all of the model's that are fused into it
    computes_in: str = ""  # a type; for float16 products, that of the accumulators


@dataclass(frozen=True)
class ModelResult(Card):
    """A whole model's outputs. They are right unless `checked_against` is None."""

    model: Model
    target: Target
    latency_ms: float  # of one run, as a program that uses the export sees it
    outputs: dict[str, Array]
    verdict: Verdict
    layers: tuple[LayerTime, ...]
    launches: int
    open_ms: float
    random_inputs: tuple[str, ...]
    tuning_notes: tuple[str, ...] = ()
    sizes: dict[str, int] = field(default_factory=dict)  # of each dimension, in this run
    inputs: dict[str, Array] = field(default_factory=dict, repr=False)  # and the first state
    accuracy: Accuracy | None = None  # over the samples, if any were given

    @property
    def error(self) -> float:
        """The largest, as a share of the largest right value. NaN if that is unknown."""
        return self.verdict.error

    @property
    def checked_against(self) -> str | None:
        return self.verdict.against

    @property
    def notes(self) -> list[str]:
        return [*notes_on(self.model, self.target), *self.tuning_notes, *self.verdict.notes]

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.model.name,
            **device_fields(self.target.device),
            "threads": self.target.threads,
            "latency_ms": figure(self.latency_ms),
            "open_ms": figure(self.open_ms),
            "launches": self.launches,
            "error": figure(self.error) if math.isfinite(self.error) else None,
            "checked_against": self.checked_against,
            "accuracy": self.accuracy and self.accuracy.to_json(),
            "random_inputs": list(self.random_inputs),
            "sizes": self.sizes,
            "notes": self.notes,
            "layers": [
                {
                    **vars(row),
                    "time_ms": figure(row.time_ms),
                    "share": round(row.share, 4),
                    "operators": list(row.operators),
                }
                for row in self.layers
            ],
        }

    def card(self) -> tuple[str, Rows]:
        launches = counted(self.launches, "launch", "launches")
        random = f"random values for {', '.join(map(repr, self.random_inputs))}"
        return self.model.name, [
            ("device", target_text(self.target)),
            *(
                [("sizes", ", ".join(f"{x} {n}" for x, n in self.sizes.items()))]
                if self.sizes
                else []
            ),
            ("latency", f"{_duration(self.latency_ms)}, end to end, in {launches}"),
            ("opening", _duration(self.open_ms)),
            *([("inputs", random)] if self.random_inputs else []),
            ("check", self.verdict.text),
            *(self.accuracy.rows() if self.accuracy else []),
            *(("note", note) for note in self.notes),
        ]

    def __str__(self) -> str:
        return self.text()

    def text(self, all_layers: bool = False) -> str:
        """Show the slowest layers, or all in the order in which they run."""
        rows = [(*row[:-2], _shortened(row[-2]), row[-1]) for row in self._table(all_layers)]
        width = max(len(row[-2]) for row in rows)
        lines = (
            f"{ms:>9} {share:>6}  {''.join(f'{x:9}' for x in how)}{name:{width}}  {what}"
            for ms, share, *how, name, what in rows
        )
        lines = (printable(line.replace("\n", " ")) for line in lines)
        return "\n".join([*map(str.rstrip, lines), "", super().__str__()])

    def _repr_html_(self) -> str:
        headings, *rows = self._table(False)
        return super()._repr_html_() + html_table(rows, headings)

    def _table(self, all_layers: bool) -> list[tuple[str, ...]]:
        shown, rest = list(self.layers), []
        if not all_layers and len(shown) > LAYERS_SHOWN:
            shown.sort(key=lambda row: -row.time_ms)
            shown, rest = shown[:LAYERS_SHOWN], shown[LAYERS_SHOWN:]
        if rest:
            sums = sum(row.time_ms for row in rest), sum(row.share for row in rest)
            shown.append(
                LayerTime(f"see {option('all_layers', True)}", *sums, "", f"{len(rest):,} more")
            )
        ms = "{:.5f}" if all(row.time_ms < TINY_MS for row in self.layers) else "{:.3f}"
        rows = [("ms", "share", "schedule", "type", "name", "layer")]
        rows += [
            (ms.format(r.time_ms), f"{r.share:.1%}", r.schedule, r.computes_in, r.name, r.layer)
            for r in shown
        ]
        has_types = self.model.quantized or any(x.dtype == "float16" for x in self.model.workloads)
        return [row if has_types else (*row[:3], *row[4:]) for row in rows]


def _duration(ms: float) -> str:
    return f"{ms:.4g} ms" if ms < 9999 else f"{ms / 1e3:.1f} s"


def _shortened(name: str) -> str:
    """Exporters' names are paths, which differ at the end."""
    return name if len(name) <= NAME_WIDTH else "..." + name[3 - NAME_WIDTH :]
