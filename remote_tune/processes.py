"""Child processes that end with their parent, even when it is killed without warning."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

GRACE_S = 20.0


def python_command(code: str, *arguments: str) -> list[str]:
    """Runs code with this copy of the package, which may be in a .pyz, and not the folder's."""
    place = str(Path(__file__).parents[1])
    find_package = "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    return [sys.executable, "-P", "-c", find_package + code, place, *arguments]


def follow_parent(parent_pid: int, signal_number: int = signal.SIGKILL) -> None:
    """Signal this process once `parent_pid` is no longer its parent, and kill it if it stays."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os.kill(os.getpid(), signal_number)
        time.sleep(GRACE_S)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
