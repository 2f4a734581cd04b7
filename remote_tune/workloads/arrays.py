"""Tensors in .npy files."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from remote_tune.protocol.errors import UsageError
from remote_tune.workloads.base import Array


def read_array(path: Path) -> Array:
    """Mapped, not loaded, so that a file of the wrong shape is refused at once."""
    try:
        return np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # NumPy's header parser raises half a dozen kinds
        kind = "an .npz archive, not" if zipfile.is_zipfile(path) else "not"
        raise UsageError(
            f"{path} is {kind} a whole .npy file of numbers: write it with numpy.save"
        ) from None


def read_named_arrays(pairs: Iterable[str], names: Iterable[str]) -> dict[str, Array]:
    """From NAME=FILE.npy. A name's letter case does not matter where that leaves no doubt."""
    known, arrays = list(names), {}
    for pair in pairs:
        name, equals, file = (part.strip() for part in pair.partition("="))
        if not equals or not file:
            raise UsageError(
                f"--input {pair} should be NAME=FILE.npy, with a name from {', '.join(known)}"
            )
        alike = [candidate for candidate in known if candidate.lower() == name.lower()]
        name = alike[0] if len(alike) == 1 else name
        if name in arrays:
            raise UsageError(f"--input {name} is given twice: keep one")
        arrays[name] = read_array(Path(file).expanduser() if file.startswith("~/") else Path(file))
    return arrays


def write_array(path: Path, values: Array) -> None:
    with path.open("wb") as file:  # given a name, NumPy would add .npy to it
        np.save(file, values)
