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
    from remote_tune.models.loading import load_model
    from remote_tune.models.model import Model
    from remote_tune.models.results import ModelResult
    from remote_tune.models.running import run_model, tune_model
    from remote_tune.protocol.devices import Board, Device
    from remote_tune.protocol.errors import Error, UsageError
    from remote_tune.protocol.program import Buffer, Kernel, Launch, Program, Role
    from remote_tune.protocol.trial import Outcome
    from remote_tune.report.page import Report, write_report
    from remote_tune.schedules.own_schedule import Knobs, template
    from remote_tune.tuning.explanation import Explanation, explain
    from remote_tune.tuning.farm import list_boards
    from remote_tune.tuning.job import Interrupted, Progress
    from remote_tune.tuning.metaschedule import MetaSchedule
    from remote_tune.tuning.pair import LocalPair
    from remote_tune.tuning.results import Execution, Failure, RunResult, TuneResult
    from remote_tune.tuning.session import Session
    from remote_tune.workloads.arguments import Argument
    from remote_tune.workloads.kernel import OpenCLKernel
    from remote_tune.workloads.kernel_file import load_kernel

__all__ = [
    "Argument",
    "Board",
    "Buffer",
    "Device",
    "Error",
    "Execution",
    "Explanation",
    "Exported",
    "Failure",
    "Interrupted",
    "Kernel",
    "Knobs",
    "Launch",
    "LocalPair",
    "MetaSchedule",
    "Model",
    "ModelResult",
    "OpenCLKernel",
    "Outcome",
    "Program",
    "Progress",
    "Report",
    "Role",
    "RunResult",
    "Session",
    "TuneResult",
    "UsageError",
    "__version__",
    "explain",
    "export_library",
    "list_boards",
    "load_kernel",
    "load_model",
    "run_model",
    "template",
    "tune_model",
    "write_report",
]

_MODULES = {
    "export.library": "Exported export_library",
    "models.model": "Model",
    "models.loading": "load_model",
    "models.results": "ModelResult",
    "models.running": "run_model tune_model",
    "protocol.devices": "Board Device",
    "protocol.errors": "Error UsageError",
    "protocol.program": "Buffer Kernel Launch Program Role",
    "protocol.trial": "Outcome",
    "report.page": "Report write_report",
    "schedules.own_schedule": "Knobs template",
    "tuning.explanation": "Explanation explain",
    "tuning.farm": "list_boards",
    "tuning.job": "Interrupted Progress",
    "tuning.metaschedule": "MetaSchedule",
    "tuning.pair": "LocalPair",
    "tuning.results": "Execution Failure RunResult TuneResult",
    "tuning.session": "Session",
    "workloads.arguments": "Argument",
    "workloads.kernel": "OpenCLKernel",
    "workloads.kernel_file": "load_kernel",
}


def __getattr__(name: str) -> Any:
    for path, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{path}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
