"""A Relax function as a flat list of steps, with its constants folded."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import relax, te

from remote_tune.compiler.functions import evaluate
from remote_tune.models.files import one_line
from remote_tune.models.graph import GenericLayer, Value
from remote_tune.workloads.base import Array

# Kept whole, since they may become part of a tuned layer.
FUSIBLE = {
    *("conv2d", "matmul", "add", "subtract", "multiply", "divide"),
    *("relu", "clip", "maximum", "minimum"),
}
VIEWS = {"reshape", "flatten", "squeeze", "expand_dims", "batch_flatten"}


def _dequantized(call: Any, data: Array, scale: Array, zero: Array) -> Array:
    shape = [-1 if axis == call.attrs.axis % data.ndim else 1 for axis in range(data.ndim)]
    return (data.astype(np.float64) - zero.reshape(shape)) * scale.reshape(shape)


def _axes(call: Any, rank: int) -> list[int]:
    axes = call.attrs.axes
    return [*range(rank)][::-1] if axes is None else [int(axis) % rank for axis in axes]


# TVM folds a constant by compiling a kernel for it. These are the ones that every layer has.
FOLDS: dict[str, Callable[..., Any]] = {
    "permute_dims": lambda call, x: x.transpose(_axes(call, x.ndim)),
    "add": lambda _, a, b: a + b,
    "subtract": lambda _, a, b: a - b,
    "multiply": lambda _, a, b: a * b,
    "sqrt": lambda _, x: np.sqrt(x),
    "astype": lambda _, x: x,
    "dequantize": _dequantized,
}


@dataclass(frozen=True)
class Node:
    operator: str
    call: Any
    args: tuple[Any, ...]  # Values, tuples of them, or Relax expressions that are not tensors
    output: Value


Step = Node | GenericLayer


class Tracer:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.problems: dict[str, str] = {}  # by operator
        self.quantized = False
        self._numbers = itertools.count()

    def new(self, shape: Sequence[int], dtype: str, data: Any = None) -> Value:
        if data is not None:
            data = np.ascontiguousarray(data, dtype).reshape(shape)
        return Value(f"%{next(self._numbers)}", tuple(shape), dtype, data)

    def values_for(self, kind: Any) -> Any:
        if isinstance(kind, tvm.ir.TupleType):
            return tuple(map(self.values_for, kind.fields))
        try:
            return self.new([int(size) for size in kind.shape.values], str(kind.dtype))
        except (AttributeError, TypeError):
            raise ValueError("its shape depends on the data") from None

    def trace(self, module: Any, arguments: Sequence[Value], label: str = "") -> Any:
        """Follow `main`. With a label, it is one operator's lowered form, under that name."""
        function = module["main"]
        known = dict(zip(function.params, arguments, strict=True))

        def value_of(expr: Any) -> Any:
            if isinstance(expr, relax.Var) and expr in known:
                return known[expr]
            if isinstance(expr, tvm.ir.GenericConst):
                data = expr.value.numpy()
                return self.new(data.shape, data.dtype.name, data)
            if isinstance(expr, relax.Tuple):
                return tuple(map(value_of, expr.fields))
            if isinstance(expr, relax.TupleGetItem):
                return value_of(expr.tuple_value)[expr.index]
            return expr

        for binding in (binding for block in function.body.blocks for binding in block.bindings):
            call = binding.value
            if not isinstance(call, tvm.ir.Call):
                known[binding.var] = value_of(call)
                continue
            args = tuple(map(value_of, call.args))
            name = str(getattr(call.op, "name", "call")).rpartition(".")[2]
            try:
                known[binding.var] = self._call(module, name, call, args, binding.var.ty, label)
            except Exception as error:
                if label:
                    raise
                self.problems.setdefault(name, one_line(error))
                try:  # go on if the result's shape is known, to name every problem at once
                    known[binding.var] = self.values_for(binding.var.ty)
                except ValueError:
                    return ()
        return value_of(function.body.body)

    def lower(self, node: Node) -> list[GenericLayer]:
        """A fusible operator that nothing absorbed."""
        start = len(self.steps)
        result = self._legalized(node.operator, node.call, node.args)
        layers = [step for step in self.steps[start:] if isinstance(step, GenericLayer)]
        del self.steps[start:]
        if layers and layers[-1].outputs == (result,):
            return [*layers[:-1], dataclasses.replace(layers[-1], outputs=(node.output,))]
        return [*layers, copy(result, node.output)]

    def _call(
        self, module: Any, name: str, call: Any, args: tuple[Any, ...], kind: Any, label: str
    ) -> Any:
        if name == "shape_of":
            return relax.ShapeExpr(args[0].shape)
        if name == "shape_to_tensor":
            return self.new([len(args[0].values)], "int64", [*map(int, args[0].values)])
        result, tensors = self.values_for(kind), _flattened(args)
        self.quantized |= name in ("quantize", "dequantize")
        constant = all(tensor.data is not None for tensor in tensors)
        if name in VIEWS or (name == "permute_dims" and _keeps_order(call, args[0])):
            data = None if args[0].data is None else args[0].data.reshape(result.shape)
            return dataclasses.replace(args[0], shape=result.shape, data=data)
        if constant and name in FOLDS:
            return self.new(
                result.shape, result.dtype, FOLDS[name](call, *(t.data for t in tensors))
            )
        if name == "call_tir":
            operator = label or re.sub(r"\d+$", "", call.args[0].name_hint)
            layer = GenericLayer(
                operator, module[call.args[0]], (*tensors,), (*_flattened(result),)
            )
            if not constant:
                self.steps.append(layer)
                return result
            arrays = evaluate(layer.function, [tensor.data for tensor in tensors], layer.outputs)
            folded = tuple(self.new(x.shape, x.dtype.name, x) for x in arrays)
            return folded if isinstance(result, tuple) else folded[0]
        if label:
            raise ValueError("TVM has no plain kernel for it")
        if name in FUSIBLE and not constant:
            self.steps.append(Node(name, call, args, result))
            return result
        return self._legalized(name, call, args)

    def _legalized(self, name: str, call: Any, args: tuple[Any, ...]) -> Any:
        parameters: dict[Value, Any] = {}

        def stand_in(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return relax.Tuple([*map(stand_in, arg)])
            if not isinstance(arg, Value):
                return arg
            if arg.data is not None and not arg.shape:
                return relax.const(arg.data, arg.dtype)  # it becomes a literal in the kernel
            variable = relax.Var(f"p{len(parameters)}", relax.TensorType(arg.shape, arg.dtype))
            return parameters.setdefault(arg, variable)

        again = tvm.ir.Call(call.op, [*map(stand_in, args)], call.attrs, call.ty_args)
        builder = relax.BlockBuilder()
        with builder.function("main", list(parameters.values())):
            builder.emit_func_output(builder.emit(again))
        return self.trace(relax.transform.LegalizeOps()(builder.get()), list(parameters), name)


def copy(source: Value, target: Value) -> GenericLayer:
    """A layer that copies a tensor, converting its type if the two differ."""
    size = int(np.prod(source.shape))
    x = te.placeholder((size,), source.dtype, "source")
    y = te.compute((size,), lambda i: x[i].astype(target.dtype), "target")
    operator = "copy" if source.dtype == target.dtype else "convert"
    return GenericLayer(operator, te.create_prim_func([x, y]), (source,), (target,))


def _flattened(items: Any) -> list[Value]:
    if isinstance(items, tuple):
        return [value for item in items for value in _flattened(item)]
    return [items] if isinstance(items, Value) else []


def _keeps_order(call: Any, value: Value) -> bool:
    moved = [axis for axis in _axes(call, len(value.shape)) if value.shape[axis] > 1]
    return moved == sorted(moved)
