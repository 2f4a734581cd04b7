"""The tensors that pass through the tracker. A board reads one while its job is still sending."""

import asyncio
import tempfile
from collections.abc import AsyncIterator

from remote_tune.errors import Error, UnreachableError
from remote_tune.protocol import wire
from remote_tune.protocol.blobs import Blob, BlobStore, many_blobs
from remote_tune.protocol.messages import (
    MAX_MESSAGE_BYTES,
    PARCEL_BYTES,
    BlobName,
    Chunk,
    ToBoard,
    ToJob,
)
from remote_tune.protocol.meter import Meter
from remote_tune.tracker.dispatcher import Dispatcher, JobEntry

CACHE_BYTES = 2 << 30  # on disk
POLL_S = 0.25


class Depot:
    """UnreachableError means that a blob is not to be had now, and that asking again may work."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._blobs = BlobStore(CACHE_BYTES, tempfile.TemporaryFile, many_blobs())
        self._awaited: dict[str, tuple[asyncio.Future[Blob], set[JobEntry]]] = {}

    def held(self, digest: str) -> BlobName:
        blob = self._blobs.get(digest) or self._blobs.unfinished.get(digest)
        return BlobName(digest, blob.size if blob else 0)

    async def put(self, digest: str, chunks: AsyncIterator[Chunk], meter: Meter) -> BlobName:
        """With no digest, the chunks are a whole blob, in order."""
        blob = self._blobs.get(digest) or self._blobs.begin(digest)
        async for chunk in chunks:
            if not digest:
                blob.append(chunk.data)
            elif blob.digest != digest:
                blob.take(chunk)
            if digest not in self._awaited:  # or else the board that waits reports it
                meter.count(len(chunk.data), blob.size, blob.total)
        if digest and blob.digest != digest:
            if blob.size >= blob.total:
                self._blobs.unfinished.pop(digest, None)
            raise UnreachableError("a tensor arrived incomplete")
        self._blobs.add(blob)
        if awaited := self._awaited.pop(blob.digest, None):
            awaited[0].set_result(blob)
        return BlobName(blob.digest)

    async def get(self, name: BlobName) -> AsyncIterator[Chunk]:
        digest, offset = name.digest, max(name.offset, 0)
        whole = self._blobs.get(digest)
        while True:
            blob = whole or self._blobs.unfinished.get(digest)
            for chunk in blob.chunks(offset) if blob else ():
                yield chunk
                offset = chunk.offset + len(chunk.data)
            if whole:
                return
            whole = self._blobs.get(digest) or await self._ask_for(digest)

    def wrap(self, message: ToBoard) -> bytes:
        """A long message becomes a parcel: a blob, of which only the name is on the stream."""
        data = wire.dumps(message)
        if len(data) <= PARCEL_BYTES:
            return data
        blob = self._blobs.begin()
        blob.append(data)
        self._blobs.add(blob)
        return wire.dumps(ToBoard(parcel=blob.digest))

    def unwrap(self, digest: str) -> bytes:
        if (blob := self._blobs.get(digest)) is None:
            raise UnreachableError("a parcel was evicted before it was opened")
        if blob.size > MAX_MESSAGE_BYTES:
            raise Error(f"a message is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        return blob.read()

    async def _ask_for(self, digest: str) -> Blob | None:
        """Waits a moment. Each job that has it is asked once, however many boards are waiting."""
        future, asked = self._awaited.setdefault(digest, (asyncio.Future(), set()))
        if not (jobs := self._dispatcher.jobs_holding(digest)):
            del self._awaited[digest]
            raise UnreachableError("no job has that tensor")
        if asked.isdisjoint(jobs):
            asked.add(jobs[0])
            jobs[0].send(ToJob(need=digest))
        await asyncio.wait([future], timeout=POLL_S)
        return future.result() if future.done() else None
