"""From a model's file and options to what runs, tunes and exports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from remote_tune.api.models.drop_in import DropIn
from remote_tune.api.models.partition import Partition, all_blockers
from remote_tune.checking.process import RUNTIMES
from remote_tune.errors import UsageError, option
from remote_tune.frontends.loading import Size, Source
from remote_tune.frontends.request import Refusal
from remote_tune.graph.building import MAX_LENGTH
from remote_tune.graph.model import Model
from remote_tune.images.preprocessing import Preprocessing

Shapes = Mapping[str, Sequence[Size]]


@overload
def load_model(
    path: str | Path,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    *,
    for_runtime: Literal[None] = None,
    **options: Any,
) -> Model: ...
@overload
def load_model(
    path: str | Path,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    *,
    for_runtime: str,
    **options: Any,
) -> DropIn: ...
def load_model(  # type: ignore[misc]
    path: str | Path,
    shapes: Shapes | None = None,
    dtype: str | None = None,
    *,
    fix: Mapping[str, Any] | None = None,
    cut_at: Sequence[str] = (),
    sum: str | None = None,
    signature: str | None = None,
    dims: Mapping[str, Size] | None = None,
    max_length: int = MAX_LENGTH,
    state: Mapping[str, str] | None = None,
    for_runtime: str | None = None,
    image: Mapping[str, str] | None = None,
    fit: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    order: str | None = None,
    last_token: str | Sequence[str] = (),
) -> Model | DropIn:
    """Read an .onnx or .tflite file. Raises UsageError, naming all that is not supported.

    `shapes` gives the sizes of inputs, and `fix` makes inputs constants. `cut_at` names the
    tensors at which the model ends. `dtype="float16"` converts the convolutions and matrix
    products; inputs and outputs keep their types. `sum` is then the type of their accumulators,
    if not the device's default. `signature` chooses one of a TFLite file's, if it has several.

    A size may be a pair, for any from the first to the second: each run then chooses. `dims`
    gives sizes by the file's names for them, and `max_length` bounds those that the data decides.
    `state` maps outputs to the inputs that they are kept as; a * matches on both sides.

    With `for_runtime`, "onnxruntime" or "litert", it returns a DropIn: what we cannot compile, and
    whatever follows `cut_at`, then stays with that runtime.

    `image` makes inputs take a camera's frames, as in {"x": "nv12:1920x1080"}. `fit`, `mean`, `std`
    and `order` say how such a frame, or a photo, becomes the input.
    The outputs in `last_token` have only their last token, and the others are not computed.
    """
    if for_runtime and (image or last_token):
        keyword, why = "image" if image else "last_token", "the model's own inputs and outputs"
        raise UsageError(
            f"{option(keyword)} cannot go with {option('for_runtime')}: a drop-in keeps {why}"
        )
    more = image, Preprocessing.of(fit, mean, std, order), last_token
    source = Source.of(
        path, shapes, dtype, fix, cut_at, sum, signature, dims, max_length, state, *more
    )
    if for_runtime is None:
        try:
            return source.load()
        except Refusal as refusal:
            raise all_blockers(source.stateless(), refusal) from None
    if for_runtime.strip().lower() != (own := RUNTIMES[Path(path).suffix.lower()].key):
        raise UsageError(f"{path} is a model for {own}: use {option('for_runtime', own)}")
    # A drop-in keeps the model's inputs and outputs, so the caller still carries that state.
    return DropIn.of(Partition(source.stateless()))
