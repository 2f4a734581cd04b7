"""A layer is what one part of a Program computes: a tuned workload, a formula or a procedure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from remote_tune.expressions.formulas import Formula
from remote_tune.graph.operations import Compute, Origin, Procedure, Value
from remote_tune.workloads.attention import Attention
from remote_tune.workloads.base import Operator
from remote_tune.workloads.cached_attention import CachedAttention

BuiltIn = Operator | Attention | CachedAttention


@dataclass(frozen=True, eq=False)
class TunedLayer:
    origins: tuple[Origin, ...]
    output: Value
    workload: BuiltIn
    operands: Mapping[str, Value]  # by the workload's names for them
    # What becomes of the workload's accumulators, which it reads as `sums`. It stands in for
    # the workload's own residual and activation, or its softmax, and may do more.
    formula: Formula | None = None
    sums: Value | None = None
    joined_columns: tuple[int, ...] = ()  # of each product that a pass made part of this one
    # Its other results: what becomes of the tensors that the workload changes in place. Each starts
    # as its operand, if there is one, as far as `position`.
    updates: Mapping[str, Value] = field(default_factory=dict)

    def __str__(self) -> str:
        return str(self.workload)

    @property
    def is_bare(self) -> bool:
        """Whether the layer sums products of floats, with nothing folded into it yet."""
        is_plain = isinstance(self.workload, Operator) and not self.workload.bias
        return is_plain and self.workload.dtype != "int8" and not self.formula

    @cached_property
    def has_integer_weights(self) -> bool:
        """Whether the weights are integers, or 256ths as in a blur, so that sums may be exact."""
        weights = self.operands.get("weight", self.operands.get("b"))
        if weights is None or weights.data is None:
            return False
        if weights.data.dtype.kind != "f":
            return True
        first = weights.data[(0,) * (weights.rank - 1)]
        return all(not np.any(x % 2.0**-8) for x in (first, weights.data))

    @cached_property
    def inputs(self) -> list[Value]:
        others = self.formula.sources if self.formula else []
        return [*self.operands.values(), *(value for value in others if value is not self.sums)]

    @property
    def outputs(self) -> tuple[Value, ...]:
        return (self.output, *self.updates.values())


Layer = TunedLayer | Compute | Procedure
