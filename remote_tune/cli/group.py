"""All the commands, and how their failures are shown."""

import sys
from collections.abc import Sequence

import click

from remote_tune.cli import (
    boards,
    bridge,
    compare,
    completion,
    doctor,
    explain,
    export,
    pack_server,
    profiles,
    quantize,
    records,
    report,
    run,
    selftest,
    server,
    token,
    tracker,
    tune,
)
from remote_tune.errors import CheckError, Error, naming_flags
from remote_tune.files import tracking_inputs
from remote_tune.version import RELEASE


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(RELEASE, prog_name=completion.PROGRAM)
def cli() -> None:
    """Find the fastest correct OpenCL and CPU kernels on ARM Mali boards.

    Example: remote-tune tune matmul a=256x256 b=256x256 --simulate rk3399
    """


for module in (
    *(quantize, tune, run, compare, export, explain, report, records),
    *(tracker, token, server, pack_server, bridge, boards, profiles, doctor, selftest, completion),
):
    cli.add_command(module.command)


def fail(message: str, status: int) -> None:
    click.echo(f"Error: {message}", err=True)
    sys.exit(status)


def run_command(words: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    try:
        with tracking_inputs(), naming_flags():
            sys.exit(cli.main(words, prog_name=completion.PROGRAM, standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        fail(error.format_message(), error.exit_code)
    except click.Abort:
        sys.exit(130)
    except CheckError as error:
        fail(f"{error}. --input checks on your own values, and --no-check skips the check", 1)
    except Error as error:
        fail(str(error), error.exit_status)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except MemoryError:
        fail("this machine ran out of memory: use a smaller shape", 1)
