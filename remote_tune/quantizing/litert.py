"""AI Edge Quantizer, on some of a TFLite file's layers. This runs in a process of its own."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from ai_edge_quantizer import Quantizer, qtyping

from remote_tune.checking import litert
from remote_tune.checking.pieces import FileGraph
from remote_tune.checking.reference import Arrays
from remote_tune.quantizing.statistics import Statistics
from remote_tune.workloads.base import Array

PRODUCTS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
# These go to int8 where they lie between layers that do.
BETWEEN = {
    *("ADD", "MUL", "RELU", "HARD_SWISH", "MAX_POOL_2D", "AVERAGE_POOL_2D", "MEAN", "PAD"),
    *("RESHAPE", "TRANSPOSE", "CONCATENATION", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
UNPACKING = ("DEQUANTIZE", "DENSIFY")  # of weights that are stored as float16, or sparse
FLOAT = schema.TensorType.FLOAT32


class File:
    def __init__(self, path: Path, subgraph: int) -> None:
        self._path, self._subgraph = path, subgraph
        self._showing = lru_cache(maxsize=1)(self._open)

    def prepare(self, folded: Path, outputs: Sequence[str]) -> list[list[str]]:
        """Write the model with plain float32 weights. Returns its products, each in a list."""
        self._model, self._folded, self._outputs = self._unpacked(), folded, (*outputs,)
        flatbuffer_utils.write_model(copy.deepcopy(self._model), str(folded))
        self._operators = litert.File(folded, self._subgraph).operators()
        tensors = _tensors(self._model.subgraphs[self._subgraph])
        floats = {name for name, x in tensors.items() if x.type == FLOAT}
        stored = {name for name, x in tensors.items() if self._data(x) is not None}
        self._needed = FileGraph(self._operators).piece(outputs, ()).positions
        self._products = [
            n
            for n in self._needed
            if (x := self._operators[n]).kind in PRODUCTS
            and floats.issuperset(x.inputs)
            and stored.issuperset(x.inputs[1:])
        ]
        kinds = (self._operators[n] for n in self._needed)
        ends = (
            y for x in kinds if x.kind in {*PRODUCTS, *BETWEEN} for y in (*x.inputs, *x.outputs)
        )
        self._statistics = {name: Statistics(-1) for name in ends if name in floats - stored}
        return [[self._operators[n].name] for n in self._products]

    def observe(self, inputs: Arrays, is_first_pass: bool) -> None:
        for name, x in self._evaluate(self._folded, tuple(self._statistics), inputs).items():
            own = self._statistics[name]
            # A last axis that is no product's depth may change its size.
            is_read = any(self._operators[n].inputs[0] == name for n in self._products)
            (own.widen if is_first_pass else own.count)(x if is_read else x.reshape(-1, 1))

    def write(self, numbers: Collection[int], path: Path) -> list[list[str]]:
        """Write the model with some products in int8. Returns each one's name in that file."""
        model, chosen = copy.deepcopy(self._model), {self._products[n] for n in numbers}
        for position in chosen:
            self._mend_bias(model, position)
        _drop_unused_buffers(model)
        signatures = model.signatureDefs
        model.signatureDefs = signatures or [signature_of(model, self._subgraph)]  # it needs one
        quantizer = Quantizer(flatbuffer_utils.convert_object_to_bytearray(model))
        for x in (self._operators[n] for n in self._with_those_between(chosen)):
            quantizer.add_static_config(
                f"^{re.escape(x.name)};$", qtyping.TFLOperationName(x.kind), 8, 8
            )
        tensors, ranges = _tensors(model.subgraphs[self._subgraph]), {}
        for name, own in self._statistics.items():
            shape = [1] * len(() if tensors[name].shape is None else tensors[name].shape)
            ranges[name] = {
                x: np.full(shape, y, "f4") for x, y in zip(("min", "max"), own.range, strict=True)
            }
        data = quantizer.quantize(ranges, enable_progress_report=False).quantized_model
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(data))
        self._restore_names(model)
        model.signatureDefs = model.signatureDefs if signatures else None
        flatbuffer_utils.write_model(model, str(path))
        written = [x for x in litert.File(path, self._subgraph).operators() if x.kind in PRODUCTS]
        places = [n for n, x in enumerate(self._operators) if x.kind in PRODUCTS]
        tensors = _tensors(model.subgraphs[self._subgraph])
        for n in (n for n in chosen if tensors[written[places.index(n)].inputs[1]].type == FLOAT):
            raise ValueError(f"it left {self._operators[n]} in float")
        return [[written[places.index(n)].name] for n in self._products]

    def run(self, path: Path, inputs: Arrays) -> Arrays:
        return self._evaluate(path, self._outputs, inputs)

    def _unpacked(self) -> Any:
        """Have LiteRT work out the weights that operators unpack, and give each tensor a name."""
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(self._path.read_bytes()))
        self._model, file = model, litert.File(self._path, self._subgraph)
        graph, operators = model.subgraphs[self._subgraph], file.operators()
        for code in model.operatorCodes:  # the quantiser reads only the newer of the two fields
            code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
        for number, tensor in enumerate(graph.tensors):
            tensor.name = file.names[number].encode()
        tensors, found = _tensors(graph), list[str]()
        for x in (x for x in operators if x.kind in UNPACKING):
            if x.inputs[0] in found or self._data(tensors[x.inputs[0]]) is not None:
                found += x.outputs
        piece = FileGraph(operators).piece(found, ())
        for name, values in (file.run_piece(piece, {}, "BUILTIN_REF") if found else {}).items():
            _store(model, tensors[name], values)
        graph.operators = [x for n, x in enumerate(graph.operators) if n not in piece.positions]
        read = {int(n) for x in graph.operators for n in x.inputs} | {*map(int, graph.outputs)}
        for tensor in (x for n, x in enumerate(graph.tensors) if n not in read):
            if self._data(tensor) is not None:
                _store(model, tensor, np.zeros(0, np.float32))
                tensor.shape, tensor.shapeSignature, tensor.sparsity, tensor.type = (
                    [0],
                    None,
                    None,
                    FLOAT,
                )
        _drop_unused_buffers(model)
        return model

    def _data(self, tensor: Any) -> Any:
        data = self._model.buffers[tensor.buffer].data
        return None if data is None or not len(data) else data

    def _mend_bias(self, model: Any, position: int) -> None:
        """A bias that other operators read too is left alone."""
        x, tensors = self._operators[position], _tensors(model.subgraphs[self._subgraph])
        if len(x.inputs) < 3 or sum(x.inputs[2] in y.inputs for y in self._operators) > 1:
            return
        weight, bias = (np.frombuffer(self._data(tensors[n]), np.float32) for n in x.inputs[1:])
        depth = tensors[x.inputs[1]].shape[-1]
        if x.kind == "DEPTHWISE_CONV_2D":
            rows = weight.reshape(-1, 1, depth).T
        else:
            rows = weight.reshape(len(bias), -1, depth).swapaxes(1, 2)
        if x.kind != "FULLY_CONNECTED" or tensors[x.inputs[0]].shape[-1] == depth:
            drift = self._statistics[x.inputs[0]].drift(rows)
            _store(model, tensors[x.inputs[2]], (bias - drift).astype(np.float32))

    def _with_those_between(self, products: Collection[int]) -> list[int]:
        operators, readers = self._operators, defaultdict(set)
        for n, x in enumerate(operators):
            for name in x.inputs:
                readers[name].add(n)
        leading, floats = set(products), set(self._products) - set(products)
        for n in reversed(self._needed):
            x = operators[n]
            if x.kind in BETWEEN and x.name in self._statistics and x.name not in self._outputs:
                own = readers[x.name]
                leading |= {n} if own & leading and not own & floats else set()
        rounded = {operators[n].name for n in products}
        for n in sorted(leading):
            rounded |= {operators[n].name} if rounded & {*operators[n].inputs} else set()
        return [n for n in sorted(leading) if operators[n].name in rounded]

    def _restore_names(self, model: Any) -> None:
        """The quantiser leaves an output's name with its integers. The floats get it back."""
        graph, before = model.subgraphs[self._subgraph], self._model.subgraphs[self._subgraph]
        wanted = {
            *(x.encode() for x in self._outputs),
            *(before.tensors[n].name for n in before.outputs),
        }
        for operator in graph.operators:
            if litert.kind_of(model, operator) == "DEQUANTIZE":
                integers, floats = (
                    graph.tensors[x[0]] for x in (operator.inputs, operator.outputs)
                )
                if integers.name in wanted:
                    integers.name, floats.name = integers.name + b"_int8", integers.name

    def _open(self, path: Path, outputs: Sequence[str]) -> litert.File:
        model = flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))
        graph, model.signatureDefs = model.subgraphs[self._subgraph], None
        numbers = {x.name.decode(): n for n, x in enumerate(graph.tensors)}
        graph.outputs = [numbers[name] for name in outputs]
        flatbuffer_utils.write_model(model, str(shown := self._folded.with_stem("shown")))
        return litert.File(shown, self._subgraph)

    def _evaluate(self, path: Path, outputs: tuple[str, ...], inputs: Arrays) -> Arrays:
        computed = tuple(name for name in outputs if name not in inputs)
        found = {**inputs, **self._showing(path, computed).run(inputs, "BUILTIN", None)}
        return {name: found[name] for name in outputs}


def signature_of(model: Any, subgraph: int) -> Any:
    graph, signature = model.subgraphs[subgraph], schema.SignatureDefT()
    signature.signatureKey, signature.subgraphIndex = b"main", subgraph
    signature.inputs, signature.outputs = (
        [schema.TensorMapT(graph.tensors[n].name, n) for n in ends]
        for ends in (graph.inputs, graph.outputs)
    )
    return signature


def _tensors(graph: Any) -> dict[str, Any]:
    return {tensor.name.decode(): tensor for tensor in graph.tensors}


def _store(model: Any, tensor: Any, values: Array) -> None:
    tensor.buffer = len(model.buffers)
    model.buffers.append(schema.BufferT())
    model.buffers[-1].data = np.frombuffer(values.tobytes(), np.uint8)


def _drop_unused_buffers(model: Any) -> None:
    used = {x.buffer for graph in model.subgraphs for x in graph.tensors}
    used |= {x.buffer for x in model.metadata or ()}
    for number, buffer in enumerate(model.buffers):
        buffer.data = buffer.data if number in used else None
