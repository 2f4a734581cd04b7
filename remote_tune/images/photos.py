"""Reading a JPEG or PNG file as a viewer shows it."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from remote_tune.errors import UsageError
from remote_tune.files import note_input

SUFFIXES = (".jpg", ".jpeg", ".png")
MAX_PIXELS = 1 << 27


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def read_photo(path: Path) -> NDArray[np.uint8]:
    """Return rows of RGB pixels, turned as EXIF says, and with no alpha. Raises UsageError."""
    from PIL import Image, ImageOps

    note_input(path)
    too_large = UsageError(f"{path} has more pixels than the limit of {MAX_PIXELS:,}")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(path, formats=("JPEG", "PNG")) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, -1)
            return np.asarray(image.convert("RGB"))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError) as error:
        if reason := getattr(error, "strerror", None):
            raise UsageError(f"cannot read {path}: {reason}") from None
        raise UsageError(f"{path} is damaged, or is not a JPEG or PNG photo") from None
