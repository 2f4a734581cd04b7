"""A user's own scheduled TVM function as a Program."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from remote_tune.compiler.builder import ProgramBuilder
from remote_tune.devices.device import Device
from remote_tune.errors import UsageError
from remote_tune.program.program import Buffer, Program, Role


def prim_func(source: Any) -> Any:
    """The main function of a Schedule, an IRModule or a PrimFunc."""
    module = source.mod if isinstance(source, s_tir.Schedule) else source
    functions = [module]
    if isinstance(module, tvm.IRModule):
        named = {variable.name_hint: function for variable, function in module.functions_items()}
        functions = [named["main"]] if "main" in named else list(named.values())
    if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
        raise UsageError("give one PrimFunc, or an IRModule or Schedule with one, or a `main`")
    return functions[0]


def buffers_of(function: Any, outputs: int) -> list[Buffer]:
    count = len(function.params)
    if not 0 < outputs <= count:
        raise UsageError(f"the function has {count} parameters, so outputs must be 1 to {count}")
    buffers: list[Buffer] = []
    for position, parameter in enumerate(function.params):
        try:
            shape = tuple(int(size) for size in parameter.shape)
        except (AttributeError, TypeError):
            raise UsageError(
                f"parameter {parameter.name} must be a tensor of fixed shape"
            ) from None
        name = str(parameter.name)
        if any(name == buffer.name for buffer in buffers):  # TE names them all "placeholder"
            name = f"{name}_{position}"
        role = Role.OUTPUT if position >= count - outputs else Role.INPUT
        buffers.append(Buffer(name, str(parameter.dtype), shape, role))
    return buffers


def evaluate(function: Any, inputs: Sequence[Any], outputs: Sequence[Buffer]) -> list[Any]:
    """Run an unscheduled function on this machine."""
    function = function.with_attr("global_symbol", "main").without_attr("tirx.is_scheduled")
    blanks = [np.zeros(output.shape, output.dtype) for output in outputs]
    tensors = [
        tvm.runtime.tensor(np.reshape(array, [int(size) for size in parameter.shape]))
        for array, parameter in zip([*inputs, *blanks], function.params, strict=True)
    ]
    tvm.tirx.build(function, "llvm")(*tensors)
    results = zip(tensors[len(inputs) :], outputs, strict=True)
    return [tensor.numpy().reshape(output.shape) for tensor, output in results]


def compile_function(source: Any, device: Device, threads: int, outputs: int) -> Program:
    function, builder = prim_func(source), ProgramBuilder(device, threads)
    if device.cpu and re.search(r"blockIdx|threadIdx", function.script()):
        raise UsageError("this schedule binds GPU threads: run it on the opencl device")
    tensors = [builder.declare(buffer) for buffer in buffers_of(function, outputs)]
    try:
        builder.function(function, tensors)
    except RuntimeError as error:
        reason = re.sub(r"\s+", " ", str(error))[:400]
        raise UsageError(f"TVM cannot compile the function for {device.kind}: {reason}") from error
    return builder.program()
