"""The tracker of a private pair. It prints its port and tokens to its parent, and ends with it."""

import asyncio
import json
import signal
import sys
import tempfile
from pathlib import Path

from remote_tune.processes import follow_parent
from remote_tune.protocol.tokens import Bearer
from remote_tune.tracker.daemon import serve
from remote_tune.tracker.identity import Identity


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    follow_parent(int(sys.argv[1]), signal.SIGTERM)
    with tempfile.TemporaryDirectory(prefix="remote-tune-") as folder:
        identity = Identity(Path(folder))

        def announce(port: int) -> None:
            tokens = {bearer.value: identity.token(bearer).reveal() for bearer in Bearer}
            print(json.dumps({"port": port, **tokens}), flush=True)

        asyncio.run(serve(identity, "127.0.0.1", [0], announce))
