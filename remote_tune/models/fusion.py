"""Convolutions and matrix products absorb the scaling, bias, residual and activation after them."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from remote_tune.models.graph import GenericLayer, Layer, TunedLayer, Value
from remote_tune.models.tracing import Node, Step, Tracer
from remote_tune.workloads.base import ACTIVATIONS, DTYPES, Array, Operator
from remote_tune.workloads.conv2d import WEIGHT_LAYOUTS, Conv2d
from remote_tune.workloads.matmul import MAX_AXES, Matmul

NO_LIMITS = (-math.inf, math.inf)


def fuse(tracer: Tracer, outputs: Collection[Value]) -> list[Layer]:
    steps = list(tracer.steps)
    readers: dict[str, list[int]] = defaultdict(list)
    for position, step in enumerate(steps):
        for value in step.args if isinstance(step, Node) else step.inputs:
            if isinstance(value, Value):
                readers[value.name].append(position)
    for value in outputs:
        readers[value.name].append(len(steps))

    # A fused layer runs where its last part stood, by when its residual is ready.
    placed: dict[int, list[Layer]] = {}
    for position, step in enumerate(steps):
        if position in placed:
            continue
        if isinstance(step, GenericLayer):
            placed[position] = [step]
        elif (group := _Group.starting_at(step)) is None:
            placed[position] = [*tracer.lower(step)]
        else:
            while len(after := readers[group.output.name]) == 1 and after[0] < len(steps):
                if after[0] in placed or not group.absorb(steps[after[0]]):
                    break
                placed[position], position = [], after[0]
            placed[position] = [group.layer(tracer)]
    return needed([layer for _, layers in sorted(placed.items()) for layer in layers], outputs)


def needed(layers: list[Layer], outputs: Collection[Value]) -> list[Layer]:
    wanted, kept = {value.name for value in outputs}, []
    for layer in reversed(layers):
        results = layer.outputs if isinstance(layer, GenericLayer) else [layer.tensors["output"]]
        if any(value.name in wanted for value in results):
            wanted |= {value.name for value in layer.values}
            kept.append(layer)
    return kept[::-1]


class _Group:
    def __init__(self, workload: Operator, left: Value, right: Value, output: Value) -> None:
        self._workload, self._left, self._right, self.output = workload, left, right, output
        self._scale: Array = np.ones(math.prod(workload.bias_shape))
        self._bias: Array = np.zeros_like(self._scale)
        self._residual: Value | None = None
        self._limits = NO_LIMITS

    @classmethod
    def starting_at(cls, node: Node) -> "_Group | None":
        if node.operator not in ("conv2d", "matmul"):
            return None
        (left, right), dtype = node.args, node.output.dtype
        if dtype not in DTYPES or {left.dtype, right.dtype} != {dtype}:
            return None
        if node.operator == "matmul":
            if max(len(left.shape), len(right.shape)) > MAX_AXES:
                return None
            constant = "" if right.data is None else "b"
            return cls(
                Matmul(left.shape, right.shape, "", constant, dtype=dtype), left, right, node.output
            )
        attrs = node.call.attrs
        layout, order = attrs.data_layout.lower(), attrs.kernel_layout.lower()
        if right.data is None or layout not in WEIGHT_LAYOUTS or attrs.out_layout.lower() != layout:
            return None
        data = right.data.transpose([order.index(axis) for axis in WEIGHT_LAYOUTS[layout]])
        right = dataclasses.replace(right, shape=data.shape, data=data)
        steps: list[Any] = [(*map(int, x),) for x in (attrs.strides, attrs.padding, attrs.dilation)]
        stride, pad, dilation = steps
        groups = int(attrs.groups)
        conv = Conv2d(left.shape, right.shape, stride, pad, dilation, groups, layout, dtype=dtype)
        return cls(conv, left, right, node.output)

    def absorb(self, step: Step) -> bool:
        if not isinstance(step, Node) or step.output.shape != self.output.shape:
            return False
        is_first = step.args[0].name == self.output.name
        ours, *others = step.args if is_first else step.args[::-1]
        if ours.shape != self.output.shape:
            return False
        absorbed = self._clamp(step.operator, others) or self._combine(
            step.operator, others, is_first
        )
        if absorbed:
            self.output = step.output
        return absorbed

    def _clamp(self, operator: str, others: list[Value]) -> bool:
        if operator == "relu":
            low, high = 0.0, math.inf
        elif operator == "clip":
            low, high = (float(getattr(limit, "value", math.nan)) for limit in others)
        elif (
            operator in ("maximum", "minimum")
            and others[0].data is not None
            and others[0].data.size == 1
        ):
            limit = float(others[0].data.item())
            low, high = (limit, math.inf) if operator == "maximum" else (-math.inf, limit)
        else:
            return False
        limits = max(low, self._limits[0]), min(high, self._limits[1])
        if limits in ACTIVATIONS.values():
            self._limits = limits
        return limits in ACTIVATIONS.values()

    def _combine(self, operator: str, others: list[Value], is_first: bool) -> bool:
        if operator not in ("add", "subtract", "multiply", "divide") or self._limits != NO_LIMITS:
            return False
        (other,), shape = others, self._workload.bias_shape
        # A constant can be folded if it varies along the channels alone.
        sizes = itertools.zip_longest(other.shape[::-1], shape[::-1], fillvalue=1)
        if other.data is None or any(size not in (1, channels) for size, channels in sizes):
            fits = operator == "add" and self._residual is None and other.shape == self.output.shape
            self._residual = other if fits else self._residual
            return fits
        values = other.data.reshape(-1).astype(np.float64)
        if operator == "add" or (operator == "subtract" and is_first):
            self._bias = self._bias + (values if operator == "add" else -values)
            return True
        if (
            self._residual
            or self._right.data is None
            or not (operator == "multiply" or (operator == "divide" and is_first))
        ):
            return False
        if not np.all(np.isfinite(values) & ((values != 0) | (operator == "multiply"))):
            return False
        factor = values if operator == "multiply" else 1 / values
        self._scale, self._bias = self._scale * factor, self._bias * factor
        return True

    def layer(self, tracer: Tracer) -> TunedLayer:
        workload, right = self._workload, self._right
        if right.data is not None:
            channels_first = isinstance(workload, Conv2d) and workload.layout == "nchw"
            scale = self._scale.reshape(-1, 1, 1, 1) if channels_first else self._scale
            right = tracer.new(
                right.shape,
                right.dtype,
                right.data * scale.astype(np.float32 if right.dtype == "float16" else right.dtype),
            )
        tensors = {workload.operands[0].name: self._left, workload.operands[1].name: right}
        if self._bias.any():
            tensors["bias"] = tracer.new(self._bias.shape, right.dtype, self._bias)
        if self._residual:
            tensors["residual"] = self._residual
        activation = next((n for n, x in ACTIVATIONS.items() if x == self._limits), "none")
        fused = dataclasses.replace(
            workload, bias="bias" in tensors, residual="residual" in tensors, activation=activation
        )
        return TunedLayer(fused, {**tensors, "output": self.output})
