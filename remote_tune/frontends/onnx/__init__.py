"""ONNX files to graphs. Each family of operators has a module, which registers them."""

from collections.abc import Collection, Mapping

import onnx

from remote_tune.errors import UsageError
from remote_tune.frontends.inputs import Inputs
from remote_tune.frontends.onnx.calls import CONVERTERS, INVALID, dtype_of, one_line
from remote_tune.frontends.onnx.functions import RANDOM, defined_as_functions
from remote_tune.frontends.onnx.reader import Reader, Scope, needed_nodes, origin_of, reads_of
from remote_tune.frontends.onnx.storage import damaged, parse
from remote_tune.frontends.request import (
    Blocker,
    Refusal,
    Request,
    Start,
    by_input,
    find_name,
    import_converters,
)
from remote_tune.graph.building import DTYPES, Unsupported
from remote_tune.graph.imported import Imported, Step
from remote_tune.graph.operations import Value
from remote_tune.graph.outline import Outline

UNNAMED = ("?", "None", "-1")  # what some exporters call every open dimension

import_converters(__name__, __path__)


def operators() -> list[str]:
    """List the supported operators. Other domains' have a prefix: `com.microsoft.Attention`."""
    return sorted({*CONVERTERS, *defined_as_functions()})


def read(request: Request, data: bytes) -> Imported:
    """Import a file. Raises UsageError, which names at once all that is not supported."""
    if request.signature is not None:
        raise UsageError(f"{request.path} has no signatures to choose from: only TFLite files do")
    try:
        return _read(request, parse(request.path, data))
    except Unsupported as error:
        raise UsageError(f"{request.path} cannot be loaded: {error}") from None
    except UsageError:
        raise
    except INVALID as error:
        raise damaged(request.path, one_line(error)) from error


def outline(request: Request, data: bytes) -> Outline:
    graph = parse(request.path, data).graph
    outputs, stored = tuple(x.name for x in graph.output), {x.name for x in graph.initializer}
    nodes = needed_nodes(graph.node, outputs)[0]
    steps = (Step(origin_of(x), (*sorted(reads_of(x)),), (*filter(None, x.output),)) for x in nodes)
    saved = {}
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type and all(
            isinstance(n, int) for n in _declared(value, None)
        ):
            dtype = dtype_of(value.type.tensor_type.elem_type)
            saved[value.name] = dtype, tuple(map(int, _declared(value, None)))
    inputs = tuple(value.name for value in graph.input if value.name not in stored)
    # One with no inputs may be anything, if it is not ONNX's own.
    volatile = frozenset(
        n for n, x in enumerate(nodes) if x.op_type in RANDOM or (x.domain and not x.input)
    )
    return Outline(tuple(steps), inputs, outputs, saved, volatile)


def _starts(
    request: Request, graph: onnx.GraphProto, stored: Collection[str]
) -> Mapping[str, Start]:
    if request.starts is not None:
        return request.starts
    fed = {value.name: value for value in graph.input if value.name not in stored}
    ranks = {name: x.ndim for name, x in by_input(request.fixed, list(fed)).items()}
    ranks |= {name: len(x) for name, x in by_input(request.shapes, list(fed)).items()}
    return {name: Start(_dtype(x), (*_declared(x, ranks.get(name)),)) for name, x in fed.items()}


def _read(request: Request, model: onnx.ModelProto) -> Imported:
    graph, reader = model.graph, Reader(request.path, model, request.max_length)
    stored = reader.constants(graph)
    starts = _starts(request, graph, stored)
    nodes = [node for node in graph.node if starts.keys().isdisjoint(node.output)]
    made = [name for node in nodes for name in node.output if name]
    wanted = [find_name(typed, [*starts, *made], "tensor") for typed in request.cut_at]
    wanted = wanted or [value.name for value in graph.output]
    inputs = Inputs(reader.g, request, {name: x.sizes for name, x in starts.items()}, wanted)
    scope = Scope({**stored, **{name: inputs.add(name, x.dtype) for name, x in starts.items()}})
    reader.run(nodes, scope, wanted, reader.opsets)
    if reader.blockers:
        raise Refusal(request.path, reader.blockers, reader.cuts(nodes, scope, wanted))

    tensors = {name: item for name, item in scope.items() if isinstance(item, Value)}
    for name in wanted:
        if name not in tensors or tensors[name].dtype not in DTYPES:
            why = f"its output {name!r} is not a tensor of a type that we support"
            for node in (node for node in nodes if name in node.output):
                raise Refusal(
                    request.path, [Blocker(origin_of(node), (name,), node.op_type, why)], ()
                )
            raise Unsupported(why)
    steps = tuple(
        Step(origin_of(node), tuple(filter(None, node.input)), tuple(filter(None, node.output)))
        for node in needed_nodes(nodes, wanted)[0]
    )
    return Imported(
        reader.g,
        inputs.given,
        inputs.without_state({name: tensors[name] for name in wanted}),
        inputs.fixed,
        tensors,
        steps,
        {name: pair for name, x in tensors.items() if (pair := reader.scales.get(x))},
        bool(reader.scales),
        external_digest=reader.storage.external_digest,
        dimensions=inputs.dimensions,
        frames=inputs.frames,
        draws=tuple(
            name for step in steps if step.origin.operator in RANDOM for name in step.outputs
        ),
    )


def _dtype(value: onnx.ValueInfoProto) -> str:
    if not value.type.HasField("tensor_type"):
        raise Unsupported(f"its input {value.name!r} is not a tensor")
    if (dtype := dtype_of(value.type.tensor_type.elem_type)) not in DTYPES:
        raise Unsupported(f"its input {value.name!r} has the type {dtype}")
    return dtype


def _declared(value: onnx.ValueInfoProto, rank: int | None) -> list[int | str]:
    """List an input's sizes, or `rank` open ones. `rank` is that of the user's shape, if any.

    Exporters write an open size as -1 too, and some as 0. With no shape from the user, 0 is empty.
    """
    if not value.type.tensor_type.HasField("shape"):
        return [""] * (1 if rank is None else rank)
    return [
        d.dim_value
        if d.HasField("dim_value") and d.dim_value >= (rank is not None)
        else ("" if d.dim_param in UNNAMED else d.dim_param)
        for d in value.type.tensor_type.shape.dim
    ]
