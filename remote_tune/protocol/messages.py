"""The envelopes of the tracker's calls. `tracker.proto` describes the conversation."""

from dataclasses import dataclass

from remote_tune.protocol.devices import Board
from remote_tune.protocol.trial import Result, Sensors, Trial

HEARTBEAT_S = 2.0
SILENCE_S = 10.0  # a peer that says nothing for this long is gone

MAX_MESSAGE_BYTES = 32 << 20
MAX_BLOB_BYTES = 2 << 30
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class BoardHello:
    key: str
    name: str  # a board that comes back under its name replaces its old entry
    instance: str  # new for each start of the server
    board: Board
    running: str = ""  # a trial that it kept working on while it was cut off


@dataclass(frozen=True)
class FromBoard:
    hello: BoardHello | None = None
    started: str = ""
    result: Result | None = None
    sensors: Sensors | None = None
    goodbye: bool = False


@dataclass(frozen=True)
class ToBoard:
    trial: Trial | None = None


@dataclass(frozen=True)
class JobHello:
    id: str
    name: str
    key: str
    device: str
    priority: int = 0


@dataclass(frozen=True)
class FromJob:
    hello: JobHello | None = None
    trial: Trial | None = None


@dataclass(frozen=True)
class Pool:
    """The boards that can serve a job, and how many jobs share them."""

    boards: int
    jobs: int


@dataclass(frozen=True)
class ToJob:
    result: Result | None = None
    pool: Pool | None = None
    notice: str = ""
    need: str = ""  # the digest of a blob to put


@dataclass(frozen=True)
class BoardStatus:
    key: str
    name: str
    state: str  # idle or busy
    job: str
    queue: int
    sensors: Sensors
    board: Board


@dataclass(frozen=True)
class Farm:
    boards: tuple[BoardStatus, ...] = ()
    release: str = ""


@dataclass(frozen=True)
class Chunk:
    data: bytes


@dataclass(frozen=True)
class BlobName:
    digest: str


@dataclass(frozen=True)
class Empty:
    pass


@dataclass(frozen=True)
class ToWorker:
    """From a server to its worker. Each blob is a file that the server holds open."""

    trial: Trial
    digests: tuple[str, ...]
    paths: tuple[str, ...]


@dataclass(frozen=True)
class FromWorker:
    board: Board | None = None
    phase: str = ""
    result: Result | None = None  # followed by the bytes of each fetched output
