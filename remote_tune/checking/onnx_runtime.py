"""ONNX Runtime, on a file or on a piece of it. This runs in a process of its own."""

from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from remote_tune.checking.pieces import FileOperator, Piece
from remote_tune.checking.process import Rejected, fastest_ms

Arrays = Mapping[str, Any]


class File:
    def __init__(self, path: Path, _subgraph: int) -> None:
        self._path = path
        # The last of each is kept, so that whatever it holds from one run shows in the next.
        self._whole = lru_cache(maxsize=1)(self._session)
        self._part = lru_cache(maxsize=1)(self._session)

    def _session(self, model: str | bytes, level: str) -> Any:
        return _session(model, level, self._must_pack)

    @cached_property
    def _must_pack(self) -> bool:
        """A session runs too few times to gain by it. But MatMulNBits rounds only if it packs."""
        return b"MatMulNBits" in self._path.read_bytes()

    @cached_property
    def _model(self) -> Any:
        import onnx

        return onnx.load_model_from_string(self._path.read_bytes())

    def operators(self) -> list[FileOperator]:
        return [
            FileOperator(
                node.op_type,
                node.name or next(iter(node.output), ""),
                tuple(_reads(node)),
                tuple(filter(None, node.output)),
            )
            for node in self._model.graph.node
        ]

    def run(self, inputs: Arrays, kernels: str, _history: None = None) -> Arrays:
        return _evaluate(self._whole(str(self._path), kernels), inputs)

    def run_piece(self, piece: Piece, inputs: Arrays, kernels: str) -> Arrays:
        model, fed = self._cut(piece, inputs)
        return _evaluate(self._part(model.SerializeToString(), kernels), fed)

    def time_ms(self, piece: Piece, inputs: Arrays, kernels: str) -> float:
        model, fed = self._cut(piece, inputs)
        session = self._part(model.SerializeToString(), kernels)
        return fastest_ms(lambda: _evaluate(session, fed))

    def standalone(self, piece: Piece, inputs: Arrays) -> tuple[bytes, list[str], list[str]]:
        """The file with its external weights inside it; or the piece, if it gives other outputs."""
        model = self._model
        if {value.name for value in model.graph.output} != {*piece.outputs}:
            model = self._cut(piece, inputs)[0]
        for tensor in _tensors(model.graph):
            self._embed(tensor)
        stored = {tensor.name for tensor in model.graph.initializer}
        given = [value.name for value in model.graph.input if value.name not in stored]
        return model.SerializeToString(), given, [value.name for value in model.graph.output]

    def arbitrate(self, piece: Piece, inputs: Arrays) -> Arrays:
        """ONNX Runtime sums and multiplies int64 in float64, which loses bits past 2**53."""
        from onnx.reference import ReferenceEvaluator

        if any(x.dtype.kind not in "iu" or x.itemsize < 8 for x in inputs.values()):
            raise ValueError("it is only for 64-bit integers")
        model, fed = self._cut(piece, inputs)
        results: Any = ReferenceEvaluator(model).run(None, fed)
        return dict(zip(piece.outputs, map(np.asarray, results), strict=True))

    def _cut(self, piece: Piece, inputs: Arrays) -> tuple[Any, dict[str, Any]]:
        """The piece as a model, and the inputs that it still takes."""
        from onnx import helper, numpy_helper

        source = self._model
        nodes = [source.graph.node[position] for position in piece.positions]
        stored = {name for node in nodes for name in _reads(node)}.union(piece.outputs) - {*inputs}
        constants = [tensor for tensor in source.graph.initializer if tensor.name in stored]
        fed = dict(inputs)
        # uint8 times int8 saturates on x86-64, unless the int8 side is a constant.
        if any(values.dtype == np.uint8 for values in inputs.values()):
            signed = [name for name, values in inputs.items() if values.dtype == np.int8]
            constants += [numpy_helper.from_array(fed.pop(name), name) for name in signed]
        graph = helper.make_graph(
            nodes,
            "piece",
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for n, x in fed.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in piece.outputs],
            constants,
            sparse_initializer=[
                x for x in source.graph.sparse_initializer if x.values.name in stored
            ],
        )
        for tensor in _tensors(graph):
            self._embed(tensor)
        model = helper.make_model(
            graph,
            ir_version=max(source.ir_version, 4),  # before 4, every constant is also an input
            opset_imports=source.opset_import,
            functions=source.functions,
        )
        return model, fed

    def _embed(self, tensor: Any) -> None:
        """The library follows no link, and Hugging Face's cache is made of them."""
        from onnx import external_data_helper

        for entry in tensor.external_data:
            if entry.key == "location":
                place = (self._path.parent / entry.value).resolve()
                entry.value = place.name
                external_data_helper.load_external_data_for_tensor(tensor, str(place.parent))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
                return


def _subgraphs(node: Any) -> Iterator[Any]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def _reads(node: Any) -> Iterator[str]:
    """A branch or a loop's body may read any tensor around it."""
    yield from filter(None, node.input)
    for graph in _subgraphs(node):
        yield from (name for inner in graph.node for name in _reads(inner))
        yield from (value.name for value in graph.output)


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for inner in _subgraphs(node) for tensor in _tensors(inner))


def _session(model: str | bytes, level: str, packs: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.intra_op_num_threads = 1
    # This keeps int8 sums from saturating. Its rewrite breaks some QDQ files, but those still
    # open with no optimisation, which sums them in floats.
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_prepacking", "0" if packs else "1")
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _evaluate(session: Any, inputs: Arrays) -> Arrays:
    names = [output.name for output in session.get_outputs()]
    fed = {x.name: inputs[x.name] for x in session.get_inputs() if x.name in inputs}
    try:
        return dict(zip(names, session.run(None, fed), strict=True))
    except Exception as error:  # its kinds have no common base
        raise Rejected(str(error)) from None
