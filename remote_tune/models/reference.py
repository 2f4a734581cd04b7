"""A model's right answer, on this machine: NumPy for tuned layers, TVM unscheduled for the rest."""

from collections.abc import Mapping

from remote_tune.compiler.functions import evaluate
from remote_tune.models.graph import GenericLayer, Model, Value
from remote_tune.workloads.base import Array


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
            results = evaluate(layer.function, [*map(read, layer.inputs)], layer.outputs)
            known |= {value.name: x for value, x in zip(layer.outputs, results, strict=True)}
        else:
            given = {name: read(value) for name, value in layer.tensors.items() if name != "output"}
            known[layer.tensors["output"].name] = layer.workload.reference(given)["output"].values
        for name in {value.name for value in layer.values} - wanted:
            if last_use[name] is layer:
                del known[name]
    return {name: read(value) for name, value in model.outputs.items()}
