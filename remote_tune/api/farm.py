"""Looking at a tracker's boards."""

import time
from collections.abc import Iterator

from remote_tune.errors import UnreachableError
from remote_tune.folders import tracker_folder
from remote_tune.protocol.address import Address
from remote_tune.protocol.channel import Channel
from remote_tune.protocol.messages import BoardStatus
from remote_tune.protocol.tokens import Bearer, find_token


def list_boards(tracker: str | None = None, token: str | None = None) -> tuple[BoardStatus, ...]:
    """The boards that are connected to a tracker."""
    with Channel(
        Address.find(tracker), find_token(token, Bearer.USER, tracker_folder())
    ) as channel:
        return channel.farm().boards


def watch_boards(tracker: str | None, token: str | None) -> Iterator[tuple[BoardStatus, ...] | str]:
    """The boards once a second, or a message while a tracker that had answered is away."""
    yield list_boards(tracker, token)
    while True:
        time.sleep(1)
        try:
            yield list_boards(tracker, token)
        except UnreachableError as error:
            yield str(error)
