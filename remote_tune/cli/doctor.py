import click

from remote_tune.cli import options


@click.command("doctor")
@options.reach
@options.tracker
def command(**given: str | None) -> None:
    """Check a board's OpenCL and clocks, or this machine's, and the way to any tracker named.

    Example: remote-tune doctor --ssh pi
    """
    from remote_tune.server.launcher import main

    main(["--doctor", *(f"--{flag}={text}" for flag, text in given.items() if text is not None)])
