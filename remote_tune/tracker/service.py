"""The tracker's gRPC calls: authentication and transport, with no policy."""

import asyncio
import contextlib
import functools
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc import StatusCode

from remote_tune.protocol import messages, wire
from remote_tune.protocol.address import clean_name
from remote_tune.protocol.blobs import Blob, BlobStore
from remote_tune.protocol.errors import Error
from remote_tune.protocol.messages import BoardHello, FromBoard, FromJob, ToBoard, ToJob
from remote_tune.protocol.tokens import Bearer
from remote_tune.protocol.version import PROTOCOL, RELEASE
from remote_tune.tracker.dispatcher import BoardEntry, Dispatcher, JobEntry
from remote_tune.tracker.identity import Identity

log = logging.getLogger("tracker")

CACHE_BYTES = 2 << 30  # on disk
NAME_CLASH_S = messages.HEARTBEAT_S + 1.0
BLOB_POLL_S = 1.0


class Peer:
    """One end of a stream: what waits to be written to it, and when it last spoke."""

    def __init__(self, context: Any, token: str) -> None:
        self.context, self.token = context, token
        self.heard = time.monotonic()
        self.outbox: asyncio.Queue[Any] = asyncio.Queue()
        self.dismissed = asyncio.Event()
        self.revoked = False

    async def converse(self, heartbeat: Any, handle: Callable[[bytes], None]) -> None:
        """Returns when the peer leaves or is dismissed. Raises what `handle` raises."""

        async def read() -> None:
            while (data := await self.context.read()) is not grpc.aio.EOF:
                self.heard = time.monotonic()
                handle(data)

        async def write() -> None:
            message = heartbeat  # at once, so that the peer knows that it was admitted
            with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                while True:
                    await self.context.write(wire.dumps(message))
                    try:
                        async with asyncio.timeout(messages.HEARTBEAT_S):
                            message = await self.outbox.get()
                    except TimeoutError:
                        message = heartbeat

        self.heard = time.monotonic()
        tasks = [asyncio.ensure_future(job) for job in (read(), write(), self.dismissed.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()


class TrackerService:
    def __init__(self, identity: Identity) -> None:
        self.dispatcher = Dispatcher(time.monotonic)
        self._identity = identity
        self._peers: dict[BoardEntry | JobEntry, Peer] = {}
        self._blobs = BlobStore(CACHE_BYTES, tempfile.TemporaryFile)
        self._awaited: dict[str, tuple[asyncio.Future[Blob], set[JobEntry]]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        both = set(Bearer)
        calls: dict[str, tuple[Any, Any, set[Bearer]]] = {
            "Serve": (grpc.stream_stream_rpc_method_handler, self._serve, {Bearer.BOARD}),
            "Work": (grpc.stream_stream_rpc_method_handler, self._work, {Bearer.USER}),
            "List": (grpc.unary_unary_rpc_method_handler, self._list, both),
            "Put": (grpc.stream_unary_rpc_method_handler, self._put, both),
            "Get": (grpc.unary_stream_rpc_method_handler, self._get, both),
        }
        return grpc.method_handlers_generic_handler(
            wire.SERVICE,
            {
                name: shape(functools.partial(self._guarded, method, bearers))
                for name, (shape, method, bearers) in calls.items()
            },
        )

    async def keep_watch(self) -> None:
        """Dismisses silent peers, and those whose token was rotated."""
        while True:
            before = time.monotonic()
            await asyncio.sleep(1.0)
            if time.monotonic() - before > 2.0:
                continue  # this process stalled, and has yet to read what its peers said
            valid = {
                t: self._identity.bearer_of(t) for t in {p.token for p in self._peers.values()}
            }
            for peer in self._peers.values():
                peer.revoked = valid[peer.token] is None
                if peer.revoked or time.monotonic() - peer.heard > messages.SILENCE_S:
                    peer.dismissed.set()
            self.dispatcher.review()

    async def _guarded(
        self,
        method: Callable[..., Awaitable[Any]],
        bearers: set[Bearer],
        request: Any,
        context: Any,
    ) -> Any:
        metadata = dict(context.invocation_metadata())
        token = str(metadata.get("authorization", "")).removeprefix("Bearer ")
        bearer = self._identity.bearer_of(token)
        if bearer is None:
            await context.abort(
                StatusCode.UNAUTHENTICATED,
                "the token is wrong or was rotated: run `remote-tune token` on its machine",
            )
        if bearer not in bearers:
            await context.abort(StatusCode.PERMISSION_DENIED, f"a {bearer} token cannot do that")
        if metadata.get("protocol") != str(PROTOCOL):
            await context.abort(
                StatusCode.FAILED_PRECONDITION,
                f"it speaks protocol {PROTOCOL} (release {RELEASE}), not "
                f"{metadata.get('protocol')} (release {metadata.get('release')}): "
                "install the same release on both sides",
            )
        try:
            return await method(request, Peer(context, token))
        except (Error, DecodeError, ValueError) as error:
            await context.abort(StatusCode.INVALID_ARGUMENT, str(error))
        except OSError as error:
            await context.abort(StatusCode.RESOURCE_EXHAUSTED, f"it cannot store a tensor: {error}")

    async def _serve(self, _: object, peer: Peer) -> None:
        first = await self._first(peer, FromBoard)
        clean_name(first.hello.key), clean_name(first.hello.name, "name")
        await self._settle_name(first.hello)
        board = self.dispatcher.join_board(first.hello, peer.outbox.put_nowait)
        log.info("board %s joined with key %s", board.name, first.hello.key)

        def handle(message: FromBoard) -> None:
            board.sensors = message.sensors or board.sensors
            if message.started and message.started == board.running:
                board.started = True
            if message.result:
                if message.result.measurements:
                    board.sensors = message.result.sensors
                self.dispatcher.finish(board, message.result)
                self.dispatcher.dispatch()
            if message.goodbye:
                self.dispatcher.leave_board(board, expected=True)
                peer.dismissed.set()

        try:
            handle(first)
            async with self._attending(board, peer):
                await peer.converse(ToBoard(), lambda data: handle(wire.loads(FromBoard, data)))
        finally:
            self.dispatcher.leave_board(board, expected=peer.revoked)
            self.dispatcher.review()
            log.info("board %s left", board.name)

    async def _settle_name(self, hello: BoardHello) -> None:
        """A namesake that stays silent was this board before a reboot. One that speaks is not."""
        for old in self.dispatcher.boards:
            same_name = (old.hello.key, old.name) == (hello.key, hello.name)
            if same_name and old.hello.instance != hello.instance:
                peer, asked = self._peers[old], time.monotonic()
                while old in self._peers and peer.heard < asked:
                    if time.monotonic() - asked > NAME_CLASH_S:
                        self.dispatcher.leave_board(old, expected=False)
                        peer.dismissed.set()
                    await asyncio.sleep(0.05)
                return

    async def _work(self, _: object, peer: Peer) -> None:
        first = await self._first(peer, FromJob)
        job = self.dispatcher.join_job(first.hello, peer.outbox.put_nowait)

        def handle(data: bytes) -> None:
            if trial := wire.loads(FromJob, data).trial:
                self.dispatcher.submit(job, trial, len(data))
                self.dispatcher.dispatch()

        try:
            async with self._attending(job, peer):
                await peer.converse(ToJob(), handle)
        finally:
            self.dispatcher.leave_job(job)
            self.dispatcher.review()

    async def _first(self, peer: Peer, kind: type) -> Any:
        data = await peer.context.read()
        message: Any = wire.loads(kind, data) if isinstance(data, bytes) else None
        if message is None or message.hello is None:
            raise Error("a stream must begin with a hello")
        return message

    @contextlib.asynccontextmanager
    async def _attending(self, entry: BoardEntry | JobEntry, peer: Peer) -> AsyncIterator[None]:
        self._peers[entry] = peer
        self.dispatcher.review()
        try:
            yield
        finally:
            del self._peers[entry]

    async def _list(self, _: object, peer: Peer) -> bytes:
        is_user = self._identity.bearer_of(peer.token) is Bearer.USER
        return wire.dumps(messages.Farm(self.dispatcher.status() if is_user else (), RELEASE))

    async def _put(self, chunks: AsyncIterator[bytes], _: Peer) -> bytes:
        blob = self._blobs.begin()
        async for data in chunks:
            blob.append(wire.loads(messages.Chunk, data).data)
        self._blobs.add(blob)
        if awaited := self._awaited.pop(blob.digest, None):
            awaited[0].set_result(blob)
        return wire.dumps(messages.BlobName(blob.digest))

    async def _get(self, request: bytes, peer: Peer) -> None:
        digest = wire.loads(messages.BlobName, request).digest
        blob = self._blobs.get(digest) or await self._ask_for(digest)
        if blob is None:
            await peer.context.abort(StatusCode.NOT_FOUND, "no job has that tensor")
        else:
            for chunk in blob.chunks():
                await peer.context.write(wire.dumps(messages.Chunk(chunk)))

    async def _ask_for(self, digest: str) -> Blob | None:
        """Each job that has the blob is asked once, however many boards are waiting for it."""
        future, asked = self._awaited.setdefault(digest, (asyncio.Future(), set()))
        while not future.done() and (jobs := self.dispatcher.jobs_holding(digest)):
            if asked.isdisjoint(jobs):
                asked.add(jobs[0])
                jobs[0].send(ToJob(need=digest))
            await asyncio.wait([future], timeout=BLOB_POLL_S)
        if future.done():
            return future.result()
        self._awaited.pop(digest, None)
        return None
