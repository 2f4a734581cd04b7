"""Where records, tokens and caches live."""

import os
from pathlib import Path

HOME_VARIABLE = "REMOTE_TUNE_HOME"


def data_folder() -> Path:
    if home := os.environ.get(HOME_VARIABLE):
        return Path(home).expanduser()
    import platformdirs

    return platformdirs.user_data_path("remote-tune")


def cache_folder() -> Path:
    if home := os.environ.get(HOME_VARIABLE):
        return Path(home).expanduser() / "cache"
    import platformdirs

    return platformdirs.user_cache_path("remote-tune")


def tracker_folder() -> Path:
    return data_folder() / "tracker"


def is_writable(folder: Path) -> bool:
    """Whether files can be made in it, once it is made itself."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.access(existing, os.W_OK) and existing.is_dir()
