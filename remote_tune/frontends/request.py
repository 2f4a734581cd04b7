"""What a front end is asked for: a file, and the names and shapes that its user gave."""

import difflib
import importlib
import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from remote_tune.errors import UsageError, option, shape_range
from remote_tune.expressions.arrays import Array
from remote_tune.expressions.formulas import Extent
from remote_tune.expressions.sizes import is_fixed
from remote_tune.graph.building import MAX_LENGTH, Unsupported
from remote_tune.graph.operations import Origin
from remote_tune.images.frames import Frame
from remote_tune.images.preprocessing import Preprocessing

NODES_SHOWN = 8

T = TypeVar("T")
Bounds = int | tuple[int, int]  # a size, or the least and the most that a run may choose


class NotConstant(Unsupported):
    """Something that must be known when the model is compiled is not."""

    def located(self, node: str) -> str:
        return f"in the node {node!r}, {self}" if node else str(self)

    @classmethod
    def of_sizes(cls, shapes: Mapping[str, Sequence[Extent]]) -> "NotConstant":
        """Refuse an operator that cannot follow its inputs' sizes, which are given by name."""
        varying = [f"{name!r} is {shape_range(x)}" for name, x in shapes.items() if not is_fixed(x)]
        cause = " and ".join(varying) or "one of its sizes changes from run to run"
        cure = f"give that size one value with {option('shapes')} or {option('dims')}"
        return cls(f"it needs fixed sizes, and {cause}: {cure}")


@dataclass(frozen=True)
class Start:
    """A tensor at which a part of a model begins. An open size is a name in `Request.dims`."""

    dtype: str
    sizes: tuple[int | str, ...]


@dataclass(frozen=True)
class Request:
    """A file, and what its user said of it. Names are as they were typed."""

    path: Path
    shapes: Mapping[str, tuple[Bounds, ...]] = field(default_factory=dict)
    fixed: Mapping[str, Array] = field(default_factory=dict)  # inputs that become constants
    cut_at: Sequence[str] = ()  # the outputs, in place of the file's
    signature: str | None = None  # which of a TFLite file's
    dims: Mapping[str, Bounds] = field(default_factory=dict)  # by the file's names for them
    state: Mapping[str, str] = field(default_factory=dict)  # inputs, by the outputs that feed them
    max_length: int = MAX_LENGTH
    starts: Mapping[str, Start] | None = None  # the inputs, in place of the file's
    frames: Mapping[str, Frame] = field(default_factory=dict)  # by the inputs that take them
    last_token: Sequence[str] = ()  # the outputs of which only that is wanted
    preprocessing: Preprocessing = field(default_factory=Preprocessing)


def import_converters(package: str, path: Iterable[str]) -> None:
    """Import every module of a front end, so that each registers its converters."""
    for module in pkgutil.iter_modules(path):
        importlib.import_module(f"{package}.{module.name}")


def find_name(typed: str, names: Sequence[str], kind: str) -> str:
    """Find a typed name. Case and outer spaces matter only where two differ in nothing else."""
    alike = [name for name in names if name.strip().lower() == typed.strip().lower()]
    if typed in names or len(alike) == 1:
        return typed if typed in names else alike[0]
    if not names:
        raise UsageError(f"the model has no {kind} {typed!r}, or any other")
    choices = names if len(names) <= 12 else difflib.get_close_matches(typed, names, 5, 0)
    raise UsageError(f"the model has no {kind} {typed!r}: choose from {list(choices)}")


def by_input(given: Mapping[str, T], names: Sequence[str]) -> dict[str, T]:
    """Key what the user gave by the model's own names for its inputs."""
    found: dict[str, T] = {}
    for typed, value in given.items():
        if (name := find_name(typed, names, "input")) in found:
            raise UsageError(f"the input {name!r} is given twice: keep one")
        found[name] = value
    return found


@dataclass(frozen=True)
class Blocker:
    """An operator of the file's main graph that we cannot compile."""

    origin: Origin
    outputs: tuple[str, ...]
    operator: str  # its own kind, or that of one inside it
    reason: str  # "" if we do not have that kind at all


class Refusal(UsageError):
    """Operators are not supported. The model would run if it were cut at `cuts`."""

    def __init__(self, path: Path, blockers: Sequence[Blocker], cuts: Sequence[str]) -> None:
        self.path, self.blockers, self.cuts = path, tuple(dict.fromkeys(blockers)), tuple(cuts)
        reasons = dict(sorted({x.operator: x.reason for x in reversed(self.blockers)}.items()))
        kinds = (f"{kind!r} ({why})" if why else repr(kind) for kind, why in reasons.items())
        names = list(dict.fromkeys(repr(x.origin.name) for x in self.blockers))
        more = f" and {len(names) - NODES_SHOWN:,} more" if names[NODES_SHOWN:] else ""
        nodes = f"node{'s' if names[1:] else ''} {', '.join(names[:NODES_SHOWN])}{more}"
        runtime = "onnxruntime" if path.suffix.lower() == ".onnx" else "litert"
        ending = f", or end the model first with {option('cut_at', list(cuts))}" if cuts else ""
        super().__init__(
            f"{path} has operators that are not supported: {', '.join(kinds)}. Leave the {nodes} "
            f"to the model's own runtime with {option('for_runtime', runtime)}{ending}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.blockers, self.cuts)
