"""Defines the command lines of `omni-grpo train` and `omni-grpo serve`."""

from pathlib import Path
from typing import Annotated

import typer


def train(
    recipe: Annotated[Path, typer.Argument(help="A recipe for `swift rlhf` or `megatron rlhf`.")],
    flags: Annotated[list[str] | None, typer.Argument(help="ms-swift's flags, which override the recipe.")] = None,
    doctor: Annotated[bool, typer.Option(help="Check the recipe, the environment and the data first.")] = True,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the newest whole checkpoint, or start.")] = False,
    verbose: Annotated[bool, typer.Option(help="Show the trainer's whole log in place of a line a step.")] = False,
) -> None:
    """Run the doctor, start the server that the recipe describes, train, and stop everything."""
    from swift_omni_grpo.tools.launcher.train import train

    result = train(recipe, *(flags or ()), doctor=doctor, resume=resume, verbose=verbose)
    typer.echo(f"Done. The last checkpoint is {result.checkpoint}" if result.checkpoint else "Done.")
    typer.echo(f"To see how it went: omni-grpo report {result.output_dir}")


def serve(context: typer.Context) -> None:
    """Run `swift rollout` with the plugin and restart it on failure. Takes a server or training recipe, and flags."""
    from swift_omni_grpo.server.command_line import server_command
    from swift_omni_grpo.server.supervisor import supervise
    from swift_omni_grpo.settings import Settings

    command, url = server_command(context.args)
    supervise(command, url, Settings.load(), lambda line: typer.echo(f"omni-grpo: {line}", err=True))
