import click

from remote_tune.cli import options


@click.command("doctor")
@options.tracker
def command(tracker: str | None, token: str | None) -> None:
    """Check this machine's OpenCL and clocks, and the way to a tracker if one is named.

    On a board, run `rpc_server --doctor`.

    Example: remote-tune doctor --tracker 192.168.1.10:9190
    """
    from remote_tune.server.launcher import main

    given = {"--tracker": tracker, "--token": token}
    main(["--doctor", *(f"{flag}={value}" for flag, value in given.items() if value)])
