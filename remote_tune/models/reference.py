"""A model's right answer, on this machine: NumPy for tuned layers, TVM unscheduled for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi

from remote_tune.models.graph import GenericLayer, Model, Value
from remote_tune.workloads.base import Array

_built: dict[int, Any] = {}


def evaluate(layer: GenericLayer, arrays: Sequence[Any]) -> list[Array]:
    function = layer.function.with_attr("global_symbol", "main").without_attr("tirx.is_scheduled")
    key = tvm_ffi.structural_hash(function)
    if key not in _built:
        _built[key] = tvm.tirx.build(function, "llvm")
    blanks = [np.zeros(value.shape, value.dtype) for value in layer.outputs]
    tensors = [
        tvm.runtime.tensor(np.reshape(array, [int(size) for size in parameter.shape]))
        for array, parameter in zip([*arrays, *blanks], function.params, strict=True)
    ]
    _built[key](*tensors)
    results = zip(tensors[len(arrays) :], layer.outputs, strict=True)
    return [tensor.numpy().reshape(value.shape) for tensor, value in results]


def answer(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    known = {
        **model.constants,
        **{value.name: inputs[name] for name, value in model.inputs.items()},
    }
    last_use = {value.name: layer for layer in model.layers for value in layer.values}
    wanted = {value.name for value in model.outputs.values()}

    def read(value: Value) -> Array:
        return known[value.name].reshape(value.shape)

    for layer in model.layers:
        if isinstance(layer, GenericLayer):
            results = evaluate(layer, [read(value) for value in layer.inputs])
            known |= {value.name: x for value, x in zip(layer.outputs, results, strict=True)}
        else:
            given = {name: read(value) for name, value in layer.tensors.items() if name != "output"}
            known[layer.tensors["output"].name] = layer.workload.reference(given)["output"].values
        for name in {value.name for value in layer.values} - wanted:
            if last_use[name] is layer:
                del known[name]
    return {name: read(value) for name, value in model.outputs.items()}
