"""Defines the command line of `omni-grpo doctor`."""

from pathlib import Path
from typing import Annotated

import typer


def doctor(
    recipe: Annotated[Path, typer.Argument(help="A recipe for `swift rlhf`, `swift rollout` or `megatron rlhf`.")],
    flags: Annotated[list[str] | None, typer.Argument(help="ms-swift's flags, which override the recipe.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    rows: Annotated[int | None, typer.Option(min=1, help="Open only this many rows, spread over the set.")] = None,
) -> None:
    """Check the environment, a recipe, its data and its server without loading weights. Exits 1 on an error."""
    from swift_omni_grpo.tools.doctor import diagnose

    diagnosis = diagnose.doctor(recipe, *(flags or ()), rows=rows)
    typer.echo(diagnosis.to_json() if as_json else diagnosis.render())
    raise typer.Exit(0 if diagnosis.ok else 1)
