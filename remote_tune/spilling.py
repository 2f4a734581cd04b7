"""A large model's weights lie in files, and are in memory only while something works on them.

Its own file is mapped. As long as it is, each large array that is made from it goes to an unnamed
file, which is mapped too.
"""

import errno
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from remote_tune.files import no_room
from remote_tune.folders import private_cache

LARGE_BYTES = 512 << 20  # of a model's weights
LEAST_BYTES = 256 << 10  # of an array that is worth it
ARENA_BYTES, PIECE_BYTES = 1 << 30, 64 << 20

_sources, _mappings = weakref.WeakSet[mmap.mmap](), weakref.WeakSet[mmap.mmap]()
_lock = threading.Lock()


class _Arena(mmap.mmap):
    """Many arrays share a file, since each mapping keeps a descriptor open."""

    file: BinaryIO
    used = 0


def mapped(file: BinaryIO) -> memoryview:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with _lock:
        _sources.add(mapping)
        _mappings.add(mapping)
    return memoryview(mapping)


def spilled(x: NDArray[Any]) -> NDArray[Any]:
    """The same values, which may now be read-only."""
    if x.nbytes < LEAST_BYTES or not _sources or not x.flags.c_contiguous or _is_mapped(x):
        return x
    folder = private_cache("made") or Path(tempfile.gettempdir())
    with _lock:
        arenas = (it for it in _mappings if isinstance(it, _Arena))
        arena = next((it for it in arenas if len(it) - it.used >= x.nbytes), None)
        arena = arena or _new_arena(folder, max(x.nbytes, ARENA_BYTES))
        start, arena.used = arena.used, arena.used + x.nbytes + -x.nbytes % mmap.PAGESIZE
        try:
            arena.file.seek(start)
            arena.file.write(x.reshape(-1).view("u1").data)
            arena.file.flush()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise no_room(folder, "cache", "REMOTE_TUNE_HOME") from None
    release()
    return np.frombuffer(arena, x.dtype, x.size, start).reshape(x.shape)


def _new_arena(folder: Path, size: int) -> _Arena:
    file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
    os.truncate(file.fileno(), size)
    arena = _Arena(file.fileno(), size, access=mmap.ACCESS_READ)
    arena.file = file
    weakref.finalize(arena, file.close)
    _mappings.add(arena)
    return arena


def _is_mapped(x: Any) -> bool:
    while isinstance(x, np.ndarray | memoryview):
        x = x.obj if isinstance(x, memoryview) else x.base
    return isinstance(x, mmap.mmap)


def release() -> None:
    """Drop the pages that were read. They come back from their files if they are read again."""
    with _lock:
        for mapping in _mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def pieces(parts: Iterable[bytes | memoryview]) -> Iterator[memoryview]:
    """Go through some bytes, with few of them in memory at a time."""
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            yield memoryview(part)[start : start + PIECE_BYTES]
            if len(part) >= LEAST_BYTES:
                release()
