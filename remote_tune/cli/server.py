import click


@click.command("server", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(arguments: tuple[str, ...]) -> None:
    """Offer this machine to a tracker: the same as rpc_server."""
    from remote_tune.server.launcher import main

    main(list(arguments))
