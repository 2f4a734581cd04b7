import click
from click.shell_completion import get_completion_class

PROGRAM, VARIABLE = "remote-tune", "_REMOTE_TUNE_COMPLETE"


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a script that lets a shell complete commands, options and profiles.

    Example: eval "$(remote-tune completion bash)"
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, PROGRAM, VARIABLE).source())
