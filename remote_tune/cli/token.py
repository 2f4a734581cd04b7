import click


@click.command("token")
@click.argument("bearer", type=click.Choice(["board", "user"], case_sensitive=False))
@click.option("--rotate", is_flag=True, help="Replace it. Whoever holds the old one is cut off.")
def command(bearer: str, rotate: bool) -> None:
    """Print this machine's tracker's token for boards, or for users.

    Whoever holds the user token can run any code on the boards.

    Example: remote-tune token board
    """
    from remote_tune.folders import tracker_folder
    from remote_tune.protocol.tokens import Bearer
    from remote_tune.tracker.identity import Identity

    identity = Identity(tracker_folder())
    if rotate:
        identity.rotate(Bearer(bearer))
    click.echo(identity.token(Bearer(bearer)).reveal())
