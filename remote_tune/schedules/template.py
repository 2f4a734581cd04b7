"""What a schedule template is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.compiler.tensor import Tensor
from remote_tune.expressions.formulas import Formula
from remote_tune.schedules.limits import Limits
from remote_tune.search.space import Config, Space
from remote_tune.workloads.base import Workload


class Tensors(dict[str, Tensor]):
    """A workload's tensors, by its names for them.

    In a model, a formula of the workload's sums, which it reads as `self["sums"]`, takes the place
    of the workload's own residual and activation, or of its softmax. A prologue is a formula that
    takes the place of the first operand.
    """

    def __init__(self, tensors: Mapping[str, Tensor], formula: Formula | None = None) -> None:
        super().__init__(tensors)
        self.formula = formula
        self.prologue: Formula | None = None


class Template(ABC):
    """A family of Programs for some workloads, with one Program for each configuration."""

    name: str
    # Raise it when a configuration comes to mean another Program. Older records are then kept,
    # but no longer used.
    revision: int = 1
    is_integer: bool = False  # it is asked only about int8 workloads, or only about others
    is_exact: bool = True  # whether sums of small integers come out exact
    has_rivals: bool = True  # otherwise its name tells a user nothing
    uses_tvm: bool = True  # otherwise it is built at once, in the job's own process

    @abstractmethod
    def applies(self, workload: Workload, limits: Limits) -> bool: ...

    @abstractmethod
    def space(self, workload: Any, limits: Limits) -> Space:
        """Every configuration that is worth trying and cannot overload the device."""

    @abstractmethod
    def emit(
        self,
        builder: ProgramBuilder,
        workload: Any,
        limits: Limits,
        config: Config,
        tensors: Tensors,
    ) -> None:
        """Add the kernels that compute the workload's tensors."""

    def admits(self, workload: Any, config: Config) -> bool:
        """Whether a configuration on record may still be used."""
        return True

    def describe(self, workload: Any, limits: Limits, config: Config) -> str:
        return ", ".join(f"{name}={value}" for name, value in config.items())

    def error_growth(self, config: Config) -> float:
        """How many times the plain algorithm's rounding error a right result may have."""
        return 1.0
