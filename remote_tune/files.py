"""Reading what a user wrote, and writing files that appear whole or not at all."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from remote_tune.errors import Error, UsageError

Content = bytes | memoryview

MAX_FILE_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """A small text file that a user wrote."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def write_whole(path: Path, content: Content, mode: int = 0o666) -> None:
    write_together({path: content}, mode)


def write_together(files: Mapping[Path, Content], mode: int = 0o666) -> None:
    """Raises Error, naming the file, and then leaves all of them as they were.

    Each is written beside its place and then renamed, so a program that has the old one open or
    loaded keeps it. A link is followed, and a device or a pipe is simply written to.
    """
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            with _naming(path):
                if _is_stream(path):
                    path.write_bytes(content)
                    continue
                drafts[path] = path.resolve().with_name(f".{uuid.uuid4().hex}.part")
                _draft(drafts[path], path, content, mode)
        for path, draft in drafts.items():
            with _naming(path):
                draft.replace(path.resolve())
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def _is_stream(path: Path) -> bool:
    # /dev/stdout is one even when the shell has sent it to a file.
    if (folder := path.parent.resolve()) == Path("/dev") or folder.is_relative_to("/proc"):
        return True
    return path.exists() and not (path.is_file() or path.is_dir())


def _draft(draft: Path, path: Path, content: Content, mode: int) -> None:
    if path.is_dir():
        raise IsADirectoryError(0, "it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(0, "it is read-only")
    draft.parent.mkdir(parents=True, exist_ok=True)
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if path.exists():
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.write(content)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
