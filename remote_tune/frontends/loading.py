"""From a model file to a Model."""

import dataclasses
import hashlib
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from remote_tune.errors import UsageError, option, shape_range
from remote_tune.files import LFS_POINTER, note_input
from remote_tune.frontends.request import Bounds, Request, find_name
from remote_tune.graph.imported import Imported
from remote_tune.graph.last_rows import last_row
from remote_tune.graph.model import Model
from remote_tune.graph.outline import Outline
from remote_tune.images.frames import Frame
from remote_tune.images.preprocessing import Preprocessing
from remote_tune.workloads.base import HALF_SUMS

MAX_FILE_BYTES = 2 << 30
MAX_SIZE = 1 << 30
FORMATS = (".onnx", ".tflite")

Size = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class Source:
    """A model's file and the user's options, from which it or a part of it is imported."""

    request: Request
    data: bytes = dataclasses.field(repr=False)
    is_halved: bool
    sum: str

    @classmethod
    def of(
        cls,
        path: str | Path,
        shapes: Mapping[str, Sequence[Size]] | None,
        dtype: str | None,
        fix: Mapping[str, Any] | None,
        cut_at: Sequence[str],
        sum: str | None,
        signature: str | None,
        dims: Mapping[str, Size] | None,
        max_length: int,
        state: Mapping[str, str] | None,
        image: Mapping[str, str] | None,
        preprocessing: Preprocessing,
        last_token: Sequence[str],
    ) -> "Source":
        """Read the file. The options are `load_model`'s, and a wrong one raises UsageError."""
        if dtype not in (None, "float32", "float16"):
            raise UsageError(f"a model can be converted to float16, and not to {dtype}")
        if sum is not None and sum not in HALF_SUMS:
            raise UsageError(f"accumulators are {' or '.join(HALF_SUMS)}, and not {sum}")
        if sum and dtype != "float16":
            cure = option("dtype", "float16")
            raise UsageError(f"{option('sum')} is for a model that is converted: add {cure}")
        if not isinstance(max_length, int | np.integer) or not 0 < max_length < MAX_SIZE:
            wanted = f"an integer from 1 to {MAX_SIZE - 1:,}"
            raise UsageError(f"{option('max_length')} must be {wanted}")
        data = _contents(path := Path(path))
        request = Request(
            path,
            {name: tuple(_bounds(name, n) for n in x) for name, x in (shapes or {}).items()},
            {name: np.asarray(value) for name, value in (fix or {}).items()},
            (cut_at,) if isinstance(cut_at, str) else tuple(cut_at),
            signature,
            {name: _bounds(name, size) for name, size in (dims or {}).items()},
            dict(state or {}),
            int(max_length),
            frames={name: Frame.parse(text) for name, text in (image or {}).items()},
            last_token=(last_token,) if isinstance(last_token, str) else tuple(last_token),
            preprocessing=preprocessing,
        )
        return cls(request, data, dtype == "float16", sum or "")

    def stateless(self) -> "Source":
        return dataclasses.replace(self, request=dataclasses.replace(self.request, state={}))

    def load(self, **changes: Any) -> Model:
        """Import the model, with some of the request's fields changed."""
        request = dataclasses.replace(self.request, **changes)
        imported = self._frontend.read(request, self.data)
        for typed in request.last_token:
            imported = _with_last_token(
                imported, find_name(typed, list(imported.outputs), "output")
            )
        digest, is_part = _digest(request, self.data, imported), request.starts is not None
        imported = dataclasses.replace(
            imported, digest=digest, is_part=is_part, preprocessing=request.preprocessing
        )
        return Model(request.path, imported, self.is_halved, self.sum)

    def outline(self) -> Outline:
        return self._frontend.outline(self.request, self.data)

    @property
    def _frontend(self) -> Any:
        return importlib.import_module(f"{__package__}{self.request.path.suffix.lower()}")


def _with_last_token(imported: Imported, name: str) -> Imported:
    g, x = imported.graph, imported.outputs[name]
    if x.rank < 2 or 0 in x.shape or any(name in step.inputs for step in imported.steps):
        wanted = "has tokens before its last axis, and that no operator reads"
        raise UsageError(f"{option('last_token')} needs an output that {wanted}, and not {name!r}")
    others = (y for own, y in imported.outputs.items() if own != name)
    needed = [*others, *(state.next for state in g.states), *filter(None, [g.failed])]
    new = {name: last_row(g, x, needed)}
    return dataclasses.replace(
        imported,
        outputs=imported.outputs | new,
        tensors=imported.tensors | new,
        last_token=(*imported.last_token, name),
    )


def _bounds(name: str, size: Size) -> Bounds:
    ends: list[Any] = list(size) if isinstance(size, tuple | list) else [size, size]
    is_valid = len(ends) == 2 and all(isinstance(n, int | np.integer) for n in ends)
    if not is_valid or not 0 <= ends[0] <= ends[1] < MAX_SIZE:
        wanted = f"an integer from 0 to {MAX_SIZE - 1:,}, or a range from a lower one to a higher"
        given = shape_range([size]) if is_valid else repr(size)
        raise UsageError(f"a size of {name!r} is {given}, and must be {wanted}")
    return (int(ends[0]), int(ends[1])) if ends[0] < ends[1] else int(ends[0])


def _digest(request: Request, data: bytes, imported: Imported) -> str:
    """Hash all that decides the graph: the file, what was read from beside it, and the request."""
    digest = hashlib.sha256(data)
    fixed = [(name, x.shape) for name, x in imported.fixed.items()]
    terms = [request.shapes, request.cut_at, fixed, imported.subgraph, imported.external_digest]
    digest.update(
        repr([*terms, request.dims, request.state, request.max_length, request.starts]).encode()
    )
    digest.update(repr([imported.frames, imported.last_token]).encode())
    for array in imported.fixed.values():
        digest.update(array.tobytes())
    return digest.hexdigest()


def _contents(path: Path) -> bytes:
    note_input(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"{path} is not named like a model: give an .onnx or .tflite file")
    if data.startswith(LFS_POINTER):
        raise UsageError(f"{path} is a git-lfs pointer, and not the model: run `git lfs pull`")
    return data
