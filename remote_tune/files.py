"""Reading what a user wrote, and writing files that appear whole or not at all."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path

from remote_tune.errors import Error, UsageError

Content = bytes | memoryview | Iterator[memoryview]

MAX_FILE_BYTES = 1 << 20
MIN_SCRATCH_BYTES = 1 << 20
LFS_POINTER = b"version https://git-lfs"
DRAFTS = f".{'[0-9a-f]' * 32}.part"

_inputs: ContextVar[set[Path]] = ContextVar("inputs")


@contextlib.contextmanager
def tracking_inputs() -> Iterator[None]:
    """The files that are read in this block are known to `is_input` until it ends."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: Path) -> None:
    """Whatever reads a user's file calls this, so that no output of the command replaces it."""
    _inputs.get(set()).add(path.absolute())


def is_input(path: Path) -> bool:
    return any(is_same_file(path, source) for source in _inputs.get(set()))


def is_same_file(first: Path, second: Path) -> bool:
    """Whether both paths lead to one regular file, through whatever links."""
    try:
        return first.is_file() and first.samefile(second)
    except OSError:
        return False


def read_text(path: Path) -> str:
    """A small text file that a user wrote."""
    note_input(path)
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
    """Write several files, or leave them all as they were and raise Error, naming the file.

    Each is written beside its place and then renamed, so a program that has the old one open or
    loaded keeps it. A link is followed, and a device or a pipe is simply written to.
    """
    drafts: dict[Path, Path] = {}
    with contextlib.ExitStack() as stack:
        for path, content in files.items():
            with _naming(path):
                if _is_stream(path):
                    with path.open("wb") as stream:
                        stream.writelines(_parts(content))
                    continue
                drafts[path] = path.resolve().with_name(f".{uuid.uuid4().hex}.part")
                _check_replaceable(path)
                drafts[path].parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(OSError):  # where nothing can lock, nothing sweeps
                    stack.enter_context(_locked(drafts[path].parent, fcntl.LOCK_SH))
                stack.callback(_discard, drafts[path])
                _draft(drafts[path], path, content, mode)
        for path, draft in drafts.items():
            with _naming(path):
                draft.replace(path.resolve())


def sweep_drafts(folder: Path) -> None:
    """Removes the drafts that killed writers left, unless a live one is writing in the folder."""
    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX):
        for draft in folder.glob(DRAFTS):
            _discard(draft)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If its disk fills, the Error says which folder that is."""
    require_scratch_room()  # LLVM ends the process if it cannot write a kernel
    try:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
    except OSError as error:
        folder = Path(tempfile.gettempdir())
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise no_room(folder, "temporary", "TMPDIR") from None
        if error.errno in (errno.EFBIG, errno.EROFS, errno.EIO):
            raise Error(
                f"cannot write in the temporary folder {folder}: {error.strerror}"
            ) from None
        raise


def require_scratch_room(nbytes: int = 0) -> None:
    folder = Path(tempfile.gettempdir())
    if shutil.disk_usage(folder).free < MIN_SCRATCH_BYTES + nbytes:
        raise no_room(folder, "temporary", "TMPDIR")


def no_room(folder: Path, kind: str, variable: str) -> Error:
    free_mib = shutil.disk_usage(folder).free / (1 << 20)
    return Error(
        f"the {kind} folder {folder} ran out of space, with {free_mib:.1f} MiB free: "
        f"make room there, or name another in {variable}"
    )


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    """The system drops the lock when its holder dies. Raises OSError, and never waits."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()


def _is_stream(path: Path) -> bool:
    # /dev/stdout is one even when the shell has sent it to a file.
    if (folder := path.parent.resolve()) == Path("/dev") or folder.is_relative_to("/proc"):
        return True
    return path.exists() and not (path.is_file() or path.is_dir())


def _check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(0, "it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise PermissionError(0, "it is read-only")


def _draft(draft: Path, path: Path, content: Content, mode: int) -> None:
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        if path.exists():
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
        file.writelines(_parts(content))


def _parts(content: Content) -> Iterable[bytes | memoryview]:
    return content if isinstance(content, Iterator) else [content]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
