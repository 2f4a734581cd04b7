"""Find the fastest correct version of a kernel on an ARM Mali board.

    with remote_tune.Session(simulate="rk3399") as session:
        print(session.tune("matmul a=256x256 b=256x256", trials=32))

The names in `__all__` are the public API. They load on first use, so that a board's server
and `--help` pay for none of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

from remote_tune.protocol.version import RELEASE as __version__

if TYPE_CHECKING:
    from remote_tune.export.library import Exported, export_library
    from remote_tune.models.graph import Model
    from remote_tune.models.loading import load_model
    from remote_tune.models.running import ModelResult, run_model, tune_model
    from remote_tune.protocol.devices import Board, Device
    from remote_tune.protocol.errors import Error, UsageError
    from remote_tune.protocol.program import Buffer, Kernel, Launch, Program, Role
    from remote_tune.protocol.trial import Outcome
    from remote_tune.tuning.explanation import Explanation, explain
    from remote_tune.tuning.farm import list_boards
    from remote_tune.tuning.job import Interrupted, Progress
    from remote_tune.tuning.pair import LocalPair
    from remote_tune.tuning.results import Execution, RunResult, TuneResult
    from remote_tune.tuning.session import Session

__all__ = [
    "Board",
    "Buffer",
    "Device",
    "Error",
    "Execution",
    "Explanation",
    "Exported",
    "Interrupted",
    "Kernel",
    "Launch",
    "LocalPair",
    "Model",
    "ModelResult",
    "Outcome",
    "Program",
    "Progress",
    "Role",
    "RunResult",
    "Session",
    "TuneResult",
    "UsageError",
    "__version__",
    "explain",
    "export_library",
    "list_boards",
    "load_model",
    "run_model",
    "tune_model",
]

_MODULES = (
    *("protocol.errors", "protocol.devices", "protocol.program", "protocol.trial"),
    *("tuning.session", "tuning.job", "tuning.explanation"),
    *("models.graph", "models.loading", "models.running", "export.library"),
)


def __getattr__(name: str) -> Any:
    for path in _MODULES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{path}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
