"""A bounded store of tensors, by content hash."""

import hashlib
import os
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import IO

from remote_tune.protocol.errors import Error
from remote_tune.protocol.messages import CHUNK_BYTES, MAX_BLOB_BYTES

MAX_BLOBS = 400  # each holds a file descriptor, and the usual limit of those is 1,024


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


class Blob:
    """Bytes in a file with no name, so that nothing outlives the process however it ends."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = 0
        self._hash = hashlib.sha256()

    def __del__(self) -> None:
        # Not on eviction: a transfer may still be reading it.
        self.file.close()

    def append(self, data: bytes) -> None:
        if self.size + len(data) > MAX_BLOB_BYTES:
            raise Error(f"a tensor is larger than the limit of {MAX_BLOB_BYTES >> 30} GiB")
        self.file.write(data)
        self.file.flush()
        self._hash.update(data)
        self.size += len(data)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, CHUNK_BYTES):
            yield os.pread(self.file.fileno(), CHUNK_BYTES, offset)


class BlobStore:
    """Evicts the least recently used. Whoever misses a blob asks for it again."""

    def __init__(self, capacity_bytes: int, new_file: Callable[[], IO[bytes]]) -> None:
        self.capacity_bytes = capacity_bytes
        self.size_bytes = 0
        self._new_file = new_file
        self._blobs: OrderedDict[str, Blob] = OrderedDict()

    def begin(self) -> Blob:
        return Blob(self._new_file())

    def add(self, blob: Blob, keep: Collection[str] = ()) -> None:
        """The new blob and those to `keep` stay, even past the capacity."""
        if self.get(blob.digest) is None:
            self._blobs[blob.digest] = blob
            self.size_bytes += blob.size
        for digest in list(self._blobs)[:-1]:
            if self.size_bytes <= self.capacity_bytes and len(self._blobs) <= MAX_BLOBS:
                break
            if digest not in keep:
                self.size_bytes -= self._blobs.pop(digest).size

    def get(self, digest: str) -> Blob | None:
        if digest in self._blobs:
            self._blobs.move_to_end(digest)
        return self._blobs.get(digest)
