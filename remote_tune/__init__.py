"""Find the fastest correct version of a kernel on an ARM Mali board.

    with remote_tune.Session(simulate="rk3399") as session:
        print(session.tune("matmul a=256x256 b=256x256", trials=32))

The names in `__all__` are the public API. They load on first use, so that a board's server
and `--help` pay for none of them.
"""

import importlib
from typing import TYPE_CHECKING, Any

import remote_tune.protocol  # noqa: F401 (sets what gRPC reads when it is first imported)
from remote_tune.version import RELEASE as __version__

if TYPE_CHECKING:
    from remote_tune.api.explanation import Explanation as Explanation
    from remote_tune.api.explanation import explain as explain
    from remote_tune.api.farm import list_boards as list_boards
    from remote_tune.api.models.drop_in import DropIn as DropIn
    from remote_tune.api.models.loading import load_model as load_model
    from remote_tune.api.models.results import ModelResult as ModelResult
    from remote_tune.api.models.running import run_model as run_model
    from remote_tune.api.models.tuning import ModelTuning as ModelTuning
    from remote_tune.api.models.tuning import tune_model as tune_model
    from remote_tune.api.pair import LocalPair as LocalPair
    from remote_tune.api.session import Session as Session
    from remote_tune.checking.accuracy import Accuracy as Accuracy
    from remote_tune.devices.device import Board as Board
    from remote_tune.devices.device import Device as Device
    from remote_tune.errors import Error as Error
    from remote_tune.errors import InputError as InputError
    from remote_tune.errors import UsageError as UsageError
    from remote_tune.export.library import Exported as Exported
    from remote_tune.export.library import export_library as export_library
    from remote_tune.graph.model import Model as Model
    from remote_tune.interop.tvm.metaschedule import MetaSchedule as MetaSchedule
    from remote_tune.interop.tvm.own_schedule import Knobs as Knobs
    from remote_tune.interop.tvm.own_schedule import template as template
    from remote_tune.peers.comparing import compare_model as compare_model
    from remote_tune.peers.results import PeerResult as PeerResult
    from remote_tune.program.program import Buffer as Buffer
    from remote_tune.program.program import Kernel as Kernel
    from remote_tune.program.program import Launch as Launch
    from remote_tune.program.program import Program as Program
    from remote_tune.program.program import Role as Role
    from remote_tune.program.trial import Outcome as Outcome
    from remote_tune.quantizing.job import quantize_model as quantize_model
    from remote_tune.quantizing.quantizer import SampleResult as SampleResult
    from remote_tune.quantizing.results import QuantizeResult as QuantizeResult
    from remote_tune.records.speedup import Speedup as Speedup
    from remote_tune.report.page import Report as Report
    from remote_tune.report.page import write_report as write_report
    from remote_tune.tuning.job import Interrupted as Interrupted
    from remote_tune.tuning.job import Progress as Progress
    from remote_tune.tuning.peak import Peak as Peak
    from remote_tune.tuning.results import Execution as Execution
    from remote_tune.tuning.results import Failure as Failure
    from remote_tune.tuning.results import RunResult as RunResult
    from remote_tune.tuning.results import TuneResult as TuneResult
    from remote_tune.workloads.custom.arguments import Argument as Argument
    from remote_tune.workloads.custom.kernel import OpenCLKernel as OpenCLKernel
    from remote_tune.workloads.custom.kernel_file import load_kernel as load_kernel

_MODULES = {
    "export.library": "Exported export_library",
    "graph.model": "Model",
    "api.models.loading": "load_model",
    "api.models.drop_in": "DropIn",
    "peers.comparing": "compare_model",
    "checking.accuracy": "Accuracy",
    "quantizing.job": "quantize_model",
    "quantizing.quantizer": "SampleResult",
    "quantizing.results": "QuantizeResult",
    "peers.results": "PeerResult",
    "api.models.results": "ModelResult",
    "api.models.running": "run_model",
    "api.models.tuning": "ModelTuning tune_model",
    "records.speedup": "Speedup",
    "tuning.peak": "Peak",
    "devices.device": "Board Device",
    "errors": "Error InputError UsageError",
    "program.program": "Buffer Kernel Launch Program Role",
    "program.trial": "Outcome",
    "report.page": "Report write_report",
    "interop.tvm.own_schedule": "Knobs template",
    "api.explanation": "Explanation explain",
    "api.farm": "list_boards",
    "tuning.job": "Interrupted Progress",
    "interop.tvm.metaschedule": "MetaSchedule",
    "api.pair": "LocalPair",
    "tuning.results": "Execution Failure RunResult TuneResult",
    "api.session": "Session",
    "workloads.custom.arguments": "Argument",
    "workloads.custom.kernel": "OpenCLKernel",
    "workloads.custom.kernel_file": "load_kernel",
}
__all__ = ["__version__", *" ".join(_MODULES.values()).split()]


def __getattr__(name: str) -> Any:
    for path, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{path}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
