"""TFLite files to graphs. Each family of operators is a module that registers its converters."""

from collections.abc import Sequence

from remote_tune.errors import UsageError
from remote_tune.frontends.inputs import Inputs
from remote_tune.frontends.request import (
    Refusal,
    Request,
    by_input,
    find_name,
    import_converters,
)
from remote_tune.frontends.tflite.conversion import MISMATCHES, Conversion, Shared
from remote_tune.frontends.tflite.converters import CONVERTERS, RANDOM, Complex
from remote_tune.frontends.tflite.file import ABSENT, File
from remote_tune.frontends.tflite.scales import QUANTIZED_TYPES
from remote_tune.graph.building import GraphBuilder, Unsupported
from remote_tune.graph.imported import Imported, Step
from remote_tune.graph.operations import Origin, Value
from remote_tune.graph.operators.random import RUNS
from remote_tune.graph.outline import Outline

import_converters(__name__, __path__)


def operators() -> list[str]:
    return sorted(CONVERTERS)


def _parsed(request: Request, data: bytes) -> File:
    try:
        return File(data)
    except Exception as error:  # the schema's reader checks nothing, and so raises anything
        why = str(error) if type(error) is ValueError and "buffer size" not in str(error) else ""
        raise UsageError(
            f"{request.path} is damaged, or not a TFLite model: {why or 'part of it is missing'}"
        ) from error


def outline(request: Request, data: bytes) -> Outline:
    """Outline a file. LiteRT keeps the operators that use resources in their order."""
    file = _parsed(request, data)
    graph = file.subgraphs[_chosen_subgraph(request, file)]

    def names(numbers: Sequence[int]) -> tuple[str, ...]:
        return tuple(graph.tensors[n].name for n in numbers if n != ABSENT)

    steps, ordered, earlier = [], set[int](), tuple[str, ...]()
    for n, node in enumerate(graph.nodes):
        inputs, outputs = names(node.inputs), names(node.outputs)
        origin = Origin(node.name, next(iter(outputs), ""))
        if Shared(file).has_effects(graph, node):
            inputs, outputs, earlier = (*inputs, *earlier), (*outputs, f"%{n}"), (f"%{n}",)
            ordered.add(n)
        steps.append(Step(origin, inputs, outputs))
    saved = {} if request.shapes else {x.name: (x.dtype, x.shape) for x in graph.tensors}
    random = {n for n, node in enumerate(graph.nodes) if node.name in RANDOM}
    ends = names(graph.inputs), names(graph.outputs)
    return Outline(
        tuple(steps), *ends, saved, frozenset(ordered | random), frozenset(ordered), True
    )


def read(request: Request, data: bytes) -> Imported:
    file = _parsed(request, data)
    try:
        return _imported(request, file)
    except UsageError:  # which is a ValueError too
        raise
    except Unsupported as error:
        raise UsageError(f"{request.path} is not supported: {error}") from None
    except MISMATCHES as error:
        raise UsageError(f"{request.path} is damaged: a tensor does not fit its shape") from error


def _chosen_subgraph(request: Request, file: File) -> int:
    names = list(file.signatures)
    if request.signature is None:
        if len(names) > 1:
            raise UsageError(f"{request.path} has several signatures: choose one from {names}")
        return file.signatures[names[0]] if names else 0
    if not names:
        raise UsageError(f"{request.path} has no signatures to choose from")
    return file.signatures[find_name(request.signature, names, "signature")]


def _imported(request: Request, file: File) -> Imported:
    subgraph = _chosen_subgraph(request, file)
    graph, shared = file.subgraphs[subgraph], Shared(file)
    if not graph.outputs:
        raise Unsupported("its graph has no outputs")
    main = Conversion(shared, GraphBuilder(request.max_length), graph)
    numbers = {tensor.name: number for number, tensor in enumerate(graph.tensors)}
    cuts = [numbers[find_name(typed, list(numbers), "tensor")] for typed in request.cut_at]
    inputs = _add_inputs(request, main, [graph.tensors[n].name for n in cuts or graph.outputs])
    main.run(cuts or graph.outputs)
    if shared.blockers:
        raise Refusal(request.path, shared.blockers, main.cuts(cuts or graph.outputs))
    outputs = {}
    for number in cuts or graph.outputs:
        item, tensor = main.item(number), graph.tensors[number]
        item = item.pairs(main.g) if isinstance(item, Complex) else item
        if not isinstance(item, Value) or tensor.dtype == "string":
            raise Unsupported(f"its output {tensor.name!r} has the type {tensor.dtype}")
        outputs[tensor.name] = item
    values = {
        number: item
        for number, item in main.items.items()
        if isinstance(item, Value)
        and graph.tensors[number].dtype != "string"
        and not graph.tensors[number].is_state
    }
    quantized = {
        graph.tensors[number].name: scales
        for number, value in values.items()
        if value.dtype in QUANTIZED_TYPES and (scales := main.scales(number))
    }
    tensors = {graph.tensors[number].name: value for number, value in values.items()}
    tensors |= {x.next_name: x.next for x in main.g.states if x.name != RUNS}
    return Imported(
        main.g,
        inputs.given,
        inputs.without_state(outputs),
        inputs.fixed,
        tensors,
        tuple(main.steps),
        {name: (float(x.scale), int(x.zero)) for name, x in quantized.items() if not x.scale.ndim},
        bool(quantized),
        subgraph,
        dimensions=inputs.dimensions,
        frames=inputs.frames,
        draws=tuple(x.outputs[0] for x in main.steps if x.origin.operator in RANDOM),
    )


def _add_inputs(request: Request, main: Conversion, outputs: Sequence[str]) -> Inputs:
    """Add the inputs. As in LiteRT, each has its saved sizes until it is given others."""
    if request.starts is not None:
        starts, numbers = request.starts, {x.name: n for n, x in enumerate(main.graph.tensors)}
        inputs = Inputs(main.g, request, {name: x.sizes for name, x in starts.items()}, outputs)
        for name, start in starts.items():
            x, is_complex = (
                inputs.add(name, start.dtype),
                main.graph.tensors[numbers[name]].dtype == "complex64",
            )
            main.items[numbers[name]] = Complex.of(main.g, x) if is_complex else x
        return inputs
    tensors = {main.graph.tensors[n].name: n for n in main.graph.inputs}
    resized = by_input(request.shapes, list(tensors))
    declared = {
        name: ["" if name in resized else size for size in main.graph.tensors[n].shape]
        for name, n in tensors.items()
    }
    inputs = Inputs(main.g, request, declared, outputs)
    for name, n in tensors.items():
        if (dtype := main.graph.tensors[n].dtype) == "complex64":
            main.items[n] = Complex.of(main.g, inputs.add(name, "float32", [2]))
        else:
            scales = main.scales(n) if dtype in QUANTIZED_TYPES else None
            pair = (
                (float(scales.scale), int(scales.zero))
                if scales and not scales.scale.ndim
                else None
            )
            main.items[n] = inputs.add(name, dtype, quantization=pair)
    return inputs
