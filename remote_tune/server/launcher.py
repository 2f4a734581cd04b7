"""The entry point of `rpc_server`. It imports nothing that a fresh board may lack."""

import sys

from remote_tune.server.requirements import REQUIRED, is_installed


def main(arguments: "list[str] | None" = None) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (the packed server has no installer to check it)
        sys.exit("rpc_server needs Python 3.11 or later, as in Debian 12 and Ubuntu 24.04")
    missing = [package for module, package in REQUIRED.items() if not is_installed(module)]
    if missing:
        sys.exit(f"rpc_server lacks packages: sudo apt install {' '.join(missing)}")
    from remote_tune.interrupts import ending_quietly

    with ending_quietly():
        from remote_tune.server import command

        sys.exit(command.main(arguments))
