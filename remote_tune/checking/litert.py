"""LiteRT, on a file or on a piece of it. This runs in a process of its own."""

import copy
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from remote_tune.checking.kinds import PRODUCTS
from remote_tune.checking.pieces import FileOperator, Piece
from remote_tune.checking.process import Rejected, fastest_ms

Arrays = Mapping[str, Any]

BUILTIN_NAMES = {
    code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()
}
ABSENT = -1  # an optional input
VARIABLE_USES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


class File:
    def __init__(self, path: Path, subgraph: int) -> None:
        self._data = path.read_bytes()
        self._model = schema.ModelT.InitFromPackedBuf(self._data, 0)
        self._graph = self._model.subgraphs[subgraph]
        self._runnable = self._data
        if subgraph:  # an interpreter runs a file's first graph
            graphs = [self._graph, *self._model.subgraphs[1:]]
            self._runnable = self._packed(graphs, self._model.operatorCodes)
        self._kinds = [kind_of(self._model, operator) for operator in self._graph.operators or ()]
        self._graph = _with_plain_variables(self._model, self._graph)
        # A name that is empty or taken gains the tensor's index, as it does for our users.
        graph, self._indices = self._graph, dict[str, int]()
        ends = [*_listed(graph.inputs), *_listed(graph.outputs)]
        for index in dict.fromkeys([*ends, *range(len(graph.tensors))]):
            name = (graph.tensors[index].name or b"").decode(errors="replace")
            while not name or name in self._indices:
                name += f"#{index}"
            self._indices[name] = index
        self.names = {index: name for name, index in self._indices.items()}
        for index in (n for n, tensor in enumerate(graph.tensors) if tensor.isVariable):
            self._indices[f"{self.names[index]}:next"] = index  # it is changed in place
        # The last of each is kept, so that whatever it holds from one run shows in the next.
        self._whole = lru_cache(maxsize=1)(_interpreter)
        self._part = lru_cache(maxsize=1)(_interpreter)

    def operators(self) -> list[FileOperator]:
        listed = []
        for kind, operator in zip(self._kinds, self._graph.operators or (), strict=True):
            inputs, outputs = (
                tuple(self.names[index] for index in _listed(indices) if index != ABSENT)
                for indices in (operator.inputs, operator.outputs)
            )
            states = (
                f"{x}:next" for x in inputs if self._graph.tensors[self._indices[x]].isVariable
            )
            listed.append(FileOperator(kind, next(iter(outputs), ""), inputs, (*outputs, *states)))
        return listed

    def run(self, inputs: Arrays, kernels: str, history: Sequence[Arrays] | None) -> Arrays:
        """Run the whole file. With a history, a new interpreter first runs on those inputs."""
        lite = (self._whole if history is None else _interpreter)(self._runnable, kernels)
        for each in (*(history or ()), inputs):
            results = _evaluate(lite, [each[self.names[n]] for n in _listed(self._graph.inputs)])
        return dict(zip((self.names[n] for n in self._graph.outputs), results, strict=True))

    def run_piece(self, piece: Piece, inputs: Arrays, kernels: str) -> Arrays:
        graph = self._cut(piece, inputs)
        codes = _dequantize_weights(graph, self._model.operatorCodes)
        lite = self._part(self._packed([graph, *self._model.subgraphs[1:]], codes), kernels)
        return dict(zip(piece.outputs, _evaluate(lite, [*inputs.values()]), strict=True))

    def time_ms(self, piece: Piece, inputs: Arrays, kernels: str) -> float:
        lite = self._part(self._alone(piece, inputs), kernels)
        _evaluate(lite, [*inputs.values()])
        return fastest_ms(lite.invoke)

    def standalone(self, piece: Piece, inputs: Arrays) -> tuple[bytes, list[str], list[str]]:
        """The untouched file; or the piece, if it gives other outputs."""
        given, outputs = (
            [self.names[n] for n in _listed(x)] for x in (self._graph.inputs, self._graph.outputs)
        )
        if {*outputs} == {*piece.outputs}:
            return self._data, given, outputs
        return self._alone(piece, inputs), list(inputs), list(piece.outputs)

    def _alone(self, piece: Piece, inputs: Arrays) -> bytes:
        graphs = [self._cut(piece, inputs), *self._model.subgraphs[1:]]
        return self._packed(graphs, self._model.operatorCodes)

    def arbitrate(self, piece: Piece, inputs: Arrays) -> Arrays:
        """A quantised operator, in floats between the scales that the file gives its tensors.

        LiteRT's own BATCH_MATMUL ignores a scale for each channel, and its int16 functions are
        tables that are some steps off.
        """
        graph, kinds = self._cut(piece, inputs), self.operators()
        tensors, given = graph.tensors, [*inputs.values()]
        is_16x8 = any(tensor.type == schema.TensorType.INT16 for tensor in tensors)
        if not is_16x8 and kinds[piece.positions[-1]].kind not in PRODUCTS:
            raise ValueError("it is only for products and for int16")
        graph.tensors, graph.inputs = list(map(copy.copy, tensors)), list(graph.inputs)
        for index, tensor in enumerate(graph.tensors):
            if getattr(tensor.quantization, "scale", None) is None:
                continue
            if (data := self._contents(tensor)) is not None and len(data):
                given.append(np.frombuffer(data, _dtype(tensor)).reshape(_listed(tensor.shape)))
                graph.inputs.append(index)
            tensor.type, tensor.quantization, tensor.buffer = schema.TensorType.FLOAT32, None, 0
        reals = [_dequantized(tensors[n], x) for n, x in zip(graph.inputs, given, strict=True)]
        data = self._packed([graph, *self._model.subgraphs[1:]], self._model.operatorCodes)
        results = zip(
            graph.outputs, _evaluate(_interpreter(data, "BUILTIN_REF"), reals), strict=True
        )
        return dict(
            zip(piece.outputs, (_quantized(tensors[n], x) for n, x in results), strict=True)
        )

    def _cut(self, piece: Piece, inputs: Arrays) -> Any:
        graph = schema.SubGraphT()
        places: dict[int, int] = {}

        def renumbered(indices: Sequence[int] | None) -> list[int]:
            return [
                n if n == ABSENT else places.setdefault(n, len(places)) for n in _listed(indices)
            ]

        graph.inputs = renumbered([self._indices[name] for name in inputs])
        graph.outputs = renumbered([self._indices[name] for name in piece.outputs])
        graph.operators = [copy.copy(self._graph.operators[n]) for n in piece.positions]
        for operator in graph.operators:
            for field in ("inputs", "outputs", "intermediates"):
                setattr(operator, field, renumbered(getattr(operator, field)))
        graph.tensors = [self._graph.tensors[index] for index in places]
        if any(tensor.type == schema.TensorType.RESOURCE for tensor in graph.tensors):
            raise ValueError("it depends on what other operators have stored")
        return graph

    def _contents(self, tensor: Any) -> Any:
        """A large file keeps its weights after the flatbuffer."""
        stored = self._model.buffers[tensor.buffer]
        outside = memoryview(self._data)[stored.offset : stored.offset + stored.size]
        return np.frombuffer(outside, np.uint8) if stored.size else stored.data

    def _packed(self, graphs: Sequence[Any], codes: Sequence[Any]) -> bytes:
        model = schema.ModelT()
        model.version, model.operatorCodes = self._model.version, codes
        model.subgraphs, model.buffers = list(map(copy.copy, graphs)), [schema.BufferT()]
        for graph in model.subgraphs:
            graph.tensors = list(map(copy.copy, graph.tensors))
            for tensor in graph.tensors:
                buffer = schema.BufferT()
                buffer.data = self._contents(tensor)
                tensor.buffer = len(model.buffers)
                model.buffers.append(buffer)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def _listed(indices: Sequence[int] | None) -> list[int]:
    return [] if indices is None else list(map(int, indices))


def kind_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    builtin = BUILTIN_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)]
    return code.customCode.decode(errors="replace") if builtin == "CUSTOM" else builtin


def _with_plain_variables(model: Any, graph: Any) -> Any:
    """Make a graph's own variables tensors, so that a piece can be given one, or give the next.

    Each read, and each variable's last assignment, becomes a cast that changes nothing.
    """

    def of_kind(own: Any, kind: str) -> list[Any]:
        return [x for x in own.operators or () if kind_of(model, x) == kind]

    def variables(own: Any) -> dict[int, str]:
        options = {x.outputs[0]: x.builtinOptions for x in of_kind(own, "VAR_HANDLE")}
        parts = {
            n: (getattr(x, key, b"") or b"" for key in ("container", "sharedName"))
            for n, x in options.items()
        }
        return {n: "variable " + b"/".join(x).decode(errors="replace") for n, x in parts.items()}

    setups = {x.builtinOptions.initSubgraphIndex for x in of_kind(graph, "CALL_ONCE")}
    others = (x for n, x in enumerate(model.subgraphs) if x is not graph and n not in setups)
    shared = {name for other in others for name in variables(other).values()}
    names = {n: name for n, name in variables(graph).items() if name not in shared}
    lasts = {names.get(x.inputs[0]): x for x in of_kind(graph, "ASSIGN_VARIABLE")}
    plain, latest = copy.copy(graph), dict[str, int]()
    plain.tensors, plain.operators = list(graph.tensors), list(graph.operators or ())
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CAST

    def tensor_like(index: int, name: str) -> int:
        plain.tensors.append(tensor := copy.copy(graph.tensors[index]))
        tensor.name, tensor.buffer = name.encode(), 0
        return len(plain.tensors) - 1

    for place, operator in enumerate(graph.operators or ()):
        kind, cast = kind_of(model, operator), schema.OperatorT()
        if (
            kind not in VARIABLE_USES
            or not (name := names.get(operator.inputs[0]))
            or name not in lasts
        ):
            continue
        if kind == "READ_VARIABLE":
            source = latest[name] = (
                latest[name] if name in latest else tensor_like(operator.outputs[0], name)
            )
            cast.inputs, cast.outputs = [source], operator.outputs
        else:
            latest[name] = source = operator.inputs[1]
            if operator is not lasts[name]:
                continue
            cast.inputs, cast.outputs = [source], [tensor_like(source, f"{name}:next")]
        cast.opcodeIndex, plain.operators[place] = len(model.operatorCodes), cast
    model.operatorCodes = [*(model.operatorCodes or ()), code]
    return plain


def _dequantize_weights(graph: Any, codes: Sequence[Any]) -> list[Any]:
    """Given quantised weights, a float operator rounds its input to int8 as it runs.

    That error could hide one of ours, so LiteRT turns such weights into floats first.
    Returns the operator codes, with DEQUANTIZE last.
    """
    code, operators = schema.OperatorCodeT(), []
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.DEQUANTIZE
    for operator in graph.operators:
        ends = (graph.tensors[index] for index in (*operator.inputs[:1], *operator.outputs))
        is_float = all(tensor.type == schema.TensorType.FLOAT32 for tensor in ends)
        for place, index in enumerate(operator.inputs if is_float else ()):
            weight = graph.tensors[index]
            if index != ABSENT and _has_scale(weight):
                real, conversion = schema.TensorT(), schema.OperatorT()
                real.shape = weight.shape
                conversion.opcodeIndex = len(codes)
                conversion.inputs, conversion.outputs = [index], [len(graph.tensors)]
                operator.inputs[place] = len(graph.tensors)
                graph.tensors.append(real)
                operators.append(conversion)
        operators.append(operator)
    graph.operators = operators
    return [*codes, code]


def _has_scale(tensor: Any) -> bool:
    kinds = (schema.TensorType.INT4, schema.TensorType.INT8, schema.TensorType.UINT8)
    return tensor.type in kinds and getattr(tensor.quantization, "scale", None) is not None


def _dtype(tensor: Any) -> str:
    return next(x for x, code in vars(schema.TensorType).items() if code == tensor.type).lower()


def _scaling(tensor: Any, rank: int) -> list[Any]:
    """The scales and zero points, shaped to broadcast."""
    terms = tensor.quantization
    axis = min(terms.quantizedDimension, rank - 1)
    shape = [-1 if n == axis else 1 for n in range(rank)]
    zero = 0 if terms.zeroPoint is None else terms.zeroPoint
    return [np.reshape(np.asarray(x, np.float64), shape) for x in (terms.scale, zero)]


def _dequantized(tensor: Any, values: Any) -> Any:
    if getattr(tensor.quantization, "scale", None) is None:
        return values
    scale, zero = _scaling(tensor, values.ndim)
    return np.asarray((values - zero) * scale, np.float32)


def _quantized(tensor: Any, values: Any) -> Any:
    if getattr(tensor.quantization, "scale", None) is None:
        return values
    (scale, zero), limits = _scaling(tensor, values.ndim), np.iinfo(_dtype(tensor))
    return np.asarray(np.clip(np.rint(values / scale) + zero, limits.min, limits.max), limits.dtype)


def _interpreter(data: bytes, kernels: str) -> Interpreter:
    return Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType[kernels])


def _evaluate(lite: Interpreter, inputs: Sequence[Any]) -> list[Any]:
    # Our users give and get a complex number as a last axis of two floats.
    given = [
        (detail, values.view(np.complex64)[..., 0] if detail["dtype"] == np.complex64 else values)
        for detail, values in zip(lite.get_input_details(), inputs, strict=True)
    ]
    for detail, values in given:
        if tuple(detail["shape"]) != values.shape:
            lite.resize_tensor_input(detail["index"], values.shape)
    lite.allocate_tensors()
    for detail, values in given:
        lite.set_tensor(detail["index"], values)
    try:
        lite.invoke()
    except RuntimeError as error:
        raise Rejected(str(error)) from None
    results = (lite.get_tensor(detail["index"]) for detail in lite.get_output_details())
    return [x[..., None].view(np.float32) if x.dtype == np.complex64 else x for x in results]
