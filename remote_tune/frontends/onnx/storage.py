"""The file itself, and the tensors that it stores inside or beside it."""

import hashlib
import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from remote_tune import spilling
from remote_tune.errors import UsageError
from remote_tune.expressions.arrays import Array
from remote_tune.files import LFS_POINTER, note_input


def damaged(path: Path, why: str) -> UsageError:
    return UsageError(f"{path} is damaged, or not an ONNX model: {why}")


def parse(path: Path, data: bytes) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise damaged(path, "it cannot be parsed") from None
    if not model.graph.output or not model.opset_import:
        raise damaged(path, "it has no graph")
    return model


class Storage:
    """Reads a model's stored tensors, and hashes the bytes that come from other files."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._hash = hashlib.sha256()
        self._nbytes = 0
        self._mapped: dict[Path, memoryview] = {}

    @property
    def external_digest(self) -> str:
        return self._hash.hexdigest()

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            flat = places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)
            dense.flat[flat] = values
            return dense
        if external_data_helper.uses_external_data(tensor):
            raw, code = self._external_bytes(tensor), tensor.data_type
            for piece in spilling.pieces([raw]):
                self._hash.update(piece)
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
            if dtype.kind in "fiu" and len(raw) == math.prod(tensor.dims) * dtype.itemsize:
                return np.require(np.frombuffer(raw, dtype).reshape(tensor.dims), requirements="A")
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=code, raw_data=bytes(raw))
        return numpy_helper.to_array(tensor)

    def embed(self, graph: onnx.GraphProto) -> None:
        """Move a graph's external tensors into it."""
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if external_data_helper.uses_external_data(tensor):
                tensor.raw_data = bytes(self._external_bytes(tensor))
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        for attribute in (x for x in attributes if x.HasField("g")):
            self.embed(attribute.g)

    def _external_bytes(self, tensor: onnx.TensorProto) -> bytes | memoryview:
        """ONNX's own loader refuses symbolic links, of which Hugging Face's cache is made."""
        entries = {x.key: x.value for x in tensor.external_data}
        location = entries.get("location", "")
        where = f"{self._path} keeps its weights in {location!r}"
        relative = Path(os.path.normpath(location))
        if relative.anchor or ".." in relative.parts:
            raise UsageError(f"{where}, which is outside the model's folder")
        note_input(file := self._path.parent / relative)
        try:
            if not file.is_file():
                raise UsageError(f"{where}: put that file beside it")
            size, offset = file.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or size - offset
            with file.open("rb") as stream:
                if stream.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise UsageError(f"{where}, which is a git-lfs pointer: run `git lfs pull`")
                if min(offset, length) < 0 or offset + length > size:
                    raise UsageError(f"{where}, which is cut short")
                self._nbytes += length
                if file not in self._mapped and self._is_worth_mapping(size):
                    self._mapped[file] = spilling.mapped(stream)
                if file in self._mapped:
                    return self._mapped[file][offset : offset + length]
                stream.seek(offset)
                return stream.read(length)
        except OSError as error:
            raise UsageError(f"{where}, which cannot be read: {error.strerror}") from None

    def _is_worth_mapping(self, size: int) -> bool:
        """Where each tensor has its own file, one mapping is enough to have the others spilled."""
        is_first = not self._mapped and size >= spilling.LEAST_BYTES
        return size >= spilling.LARGE_BYTES or (is_first and self._nbytes >= spilling.LARGE_BYTES)
