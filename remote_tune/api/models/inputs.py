"""A model's inputs as users give them: arrays, photos, frames, and folders of samples."""

import math
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from remote_tune.api.models.drop_in import DropIn
from remote_tune.cards import counted, printable
from remote_tune.errors import UsageError, option
from remote_tune.files import note_input
from remote_tune.graph.model import Model
from remote_tune.graph.sample_sizes import valid_sizes
from remote_tune.images import conversion
from remote_tune.images.photos import is_photo, read_photo
from remote_tune.images.preprocessing import ImageInput, Pair, channel_axis
from remote_tune.protocol.meter import Notify
from remote_tune.workloads.arrays import checked_arrays, read_array
from remote_tune.workloads.base import Array, shape_text

MAX_SAMPLES = 256  # that are used, of any number
NAMES_SHOWN = 5

SampleSource = str | Path | Sequence[Any]


def front_of(model: Model | DropIn) -> Model:
    return model.front if isinstance(model, DropIn) else model


def given_inputs(model: Model | DropIn, inputs: Mapping[str, Any] | None) -> dict[str, Array]:
    """Read each input that is a path, and refuse any that is not what the model takes."""
    front, arrays = front_of(model), dict(inputs or {})
    for name in arrays.keys() & front.inputs.keys():
        label, framed = f"the input {name!r}", front.imported.frames.get(name)
        if isinstance(value := arrays[name], str | os.PathLike):
            label, arrays[name] = str(value), _read(front, name, Path(value))
        if framed and framed.frame and np.shape(arrays[name]) != framed.frame.shape:
            sizes = shape_text(np.shape(arrays[name])), framed.frame, shape_text(framed.frame.shape)
            raise UsageError("{} is {}, and a frame of {} is {}".format(label, *sizes))
    return checked_arrays(arrays, [tensor for tensor in model.tensors if tensor.is_given])


def _read(model: Model, name: str, path: Path, is_sample: bool = False) -> Array:
    frame = getattr(model.imported.frames.get(name), "frame", None)
    if is_photo(path):
        pixels = read_photo(path)
        height, width, _ = pixels.shape
        if not frame:
            return conversion.from_pixels(pixels, _image_input(model, name, (width, height)))
        if not is_sample and (width, height) != (frame.width, frame.height):
            raise UsageError(f"{path} is {width}x{height}, and {name!r} takes frames of {frame}")
        return conversion.to_frame(pixels, frame)
    if not frame or path.suffix.lower() == ".npy":
        return read_array(path)
    note_input(path)
    try:
        if (size := path.stat().st_size) != (wanted := math.prod(frame.shape)):
            raise UsageError(f"{path} has {size:,} bytes, and a frame of {frame} has {wanted:,}")
        return np.fromfile(path, np.uint8).reshape(frame.shape)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None


def _image_input(model: Model, name: str, size: Pair) -> ImageInput:
    """Where a run chooses the sides, they keep the photo's proportions as far as they can."""
    (tensor,) = (x for x in model.tensors if x.name == name)
    numbers, dimensions = tensor.sizes or [0] * len(tensor.shape), model.dimensions
    pairs = zip(numbers, tensor.shape, strict=True)
    shape: list[Any] = [(dimensions[n - 1].low, most) if n else most for n, most in pairs]
    axis = channel_axis(name, shape, model.path.suffix.lower() == ".onnx")
    sides = dict(zip([n for n in range(len(shape)) if n != axis][::-1], size, strict=False))
    fixed = [tensor.shape[n] / side for n, side in sides.items() if not numbers[n]]
    ratio = min(fixed or [1, *(tensor.shape[n] / side for n, side in sides.items())])
    wanted = [x.high for x in dimensions]
    for n, number in (pair for pair in enumerate(numbers) if pair[1]):
        own = round(sides[n] * ratio) if n in sides else 1
        wanted[number - 1] = int(np.clip(own, *shape[n]))
    sizes = valid_sizes(model.imported, dimensions, tuple(wanted), {}, {})
    chosen = tuple(sizes[n - 1] if n else x for n, x in zip(numbers, tensor.shape, strict=True))
    scales = model.imported.scales.get(name)
    return ImageInput(name, chosen, tensor.dtype, axis, model.imported.preprocessing, scales)


class Samples:
    """Sets of inputs, each read when it is asked for. `items` are their files, or themselves."""

    def __init__(self, model: Model | DropIn, source: SampleSource, notify: Notify) -> None:
        self._model = model
        if isinstance(source, str | os.PathLike):
            self.label, every = str(source), _listed(Path(source), notify)
        else:
            self.label, every = option("samples"), list(source)
        if not every:
            raise UsageError(f"{self.label} has no samples: JPEG or PNG photos, .npy or .npz files")
        places = np.linspace(0, len(every) - 1, min(len(every), MAX_SAMPLES)).round()
        self.items: list[Any] = [every[int(n)] for n in places]
        if len(every) > MAX_SAMPLES:
            notify(f"using {MAX_SAMPLES} of the {len(every):,} samples in {self.label}")

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> dict[str, Array]:
        """Raises UsageError, which names the sample."""
        item, front = self.items[number], front_of(self._model)
        is_file = isinstance(item, str | os.PathLike)
        label = str(item) if is_file else f"sample {number}"
        try:
            arrays = given_inputs(self._model, self._by_name(Path(item) if is_file else item))
            front.sizes_of(arrays)
            if missing := [name for name in front.inputs if name not in arrays]:
                raise UsageError(f"it lacks the input {missing[0]!r}")
            if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in arrays.values()):
                raise UsageError("it has a NaN or an infinity")
        except UsageError as error:
            raise error if label in str(error) else UsageError(f"{label}: {error}") from None
        return arrays

    def _by_name(self, item: Any) -> Mapping[str, Any]:
        front = front_of(self._model)
        if isinstance(item, Path) and item.suffix.lower() == ".npz":
            item = _read_archive(item)
            if len(item) == len(front.inputs) == 1:
                (item,) = item.values()
        if isinstance(item, Mapping):
            return item
        if len(front.inputs) != 1:
            names = ", ".join(map(repr, front.inputs))
            raise UsageError(f"the model has the inputs {names}: give .npz files that have each")
        ((name, tensor),) = front.inputs.items()
        values = _read(front, name, item, True) if isinstance(item, Path) else np.asarray(item)
        return {name: values[None] if values.ndim == tensor.rank - 1 else values}


def _listed(folder: Path, notify: Notify) -> list[Any]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder: {option('samples')} needs one with samples")
    found, others = list[Path](), list[Path]()
    for path in sorted(x for x in folder.rglob("*") if not x.is_dir()):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_sample = not is_hidden and (is_photo(path) or path.suffix.lower() in (".npy", ".npz"))
        (found if is_sample else others).append(path)
        note_input(path)
    if found and others:
        names = ", ".join(repr(str(x.relative_to(folder))) for x in others[:NAMES_SHOWN])
        kinds = "a JPEG, PNG, .npy or .npz sample"
        what = counted(len(others), f"file that is not {kinds}", f"files, none of them {kinds}")
        more = " and others" if others[NAMES_SHOWN:] else ""
        notify(printable(f"in {folder}, skipping {what}: {names}{more}"))
    return found


def _read_archive(path: Path) -> dict[str, Array]:
    note_input(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        raise UsageError(f"{path} is not a whole .npz file: write it with numpy.savez") from None
