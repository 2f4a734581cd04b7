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
    from remote_tune.devices.profiles import load_profile, profile_names

    profiles = [load_profile(name) for name in profile_names()]
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(profile) for profile in profiles]))
        return
    rows = []
    for profile in profiles:
        best = profile.board.devices[0]
        gpu = (best.name, best.opencl.max_group) if best.opencl else ("", "")
        clusters = [(d.name, d.cpu) for d in profile.board.devices if d.cpu]
        alike = clusters if len(clusters) < 3 else [clusters[-1], *clusters[1:-1]]
        cores = " + ".join(f"{len(cpu.cores)} {name}" for name, cpu in alike)
        guessed = f"{len(profile.unconfirmed)} field(s)"
        rows.append((profile.name, *gpu, cores, guessed, profile.description))
    console().print(table(("name", "GPU", "work-group", "CPU", "unconfirmed", "boards"), rows))
