import dataclasses
import json

import click

from remote_tune.cli import options


@click.command("profiles")
@options.as_json
def command(as_json: bool) -> None:
    """List the boards that --simulate and --profile know.

    Example: remote-tune profiles --json
    """
    from remote_tune.cli.tables import console, table
    from remote_tune.protocol.profiles import load_profile, profile_names

    profiles = [load_profile(name) for name in profile_names()]
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(profile) for profile in profiles]))
        return
    rows = []
    for profile in profiles:
        gpu, *cpus = profile.board.devices
        assert gpu.opencl
        cores = " + ".join(f"{len(d.cpu.cores)} {d.name}" for d in cpus if d.cpu)
        guessed = f"{len(profile.unconfirmed)} field(s)"
        rows.append(
            (profile.name, gpu.name, gpu.opencl.max_group, cores, guessed, profile.description)
        )
    console().print(table(("name", "GPU", "work-group", "CPU", "unconfirmed", "boards"), rows))
