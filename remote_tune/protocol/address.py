"""Where a tracker listens, and what may name a board."""

import os
import re
from dataclasses import dataclass

from remote_tune.errors import UsageError

DEFAULT_PORT = 9190
TRACKER_VARIABLE = "REMOTE_TUNE_TRACKER"


@dataclass(frozen=True)
class Address:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT

    @classmethod
    def find(cls, given: str | None, port: int = DEFAULT_PORT) -> "Address":
        """The address given, else the environment's, else this machine's."""
        text = (given or os.environ.get(TRACKER_VARIABLE, "")).strip()
        if not text:
            return cls()
        match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
        if not match or not 0 < int(match[3] or port) < 65536:
            raise UsageError(f"the address {text!r} should look like 192.168.1.10:9190")
        return cls(match[1] or match[2], int(match[3] or port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def clean_name(text: str, what: str = "key") -> str:
    """A key or a board's name, in the form in which it is compared."""
    name = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9_][a-z0-9_.:+-]{0,63}", name):
        raise UsageError(
            f"the {what} {text[:70]!r} should be 1 to 64 letters, digits or _ . : + -, like rk3399"
        )
    return name


def name_from(host: str) -> str:
    """A key or a board's name, made from whatever a host is called."""
    return re.sub(r"[^a-z0-9]+", "-", host.lower()).strip("-")[:48] or "board"
