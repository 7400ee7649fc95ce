"""`omni-grpo convert`."""

import json
import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from swift_omni_grpo.errors import ConfigError


class FormatName(str, Enum):
    avqa_r1_6k = "avqa-r1-6k"
    r1_aqa = "r1-aqa"
    r1_omni = "r1-omni"
    time_r1 = "time-r1"


def convert(
    source: Annotated[Path, typer.Argument(help="An AVQA-R1-6K, R1-AQA, R1-Omni or Time-R1 file: JSON or JSON Lines.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write.", show_default="SOURCE's name, in .swift.jsonl"),
    ] = None,
    media_root: Annotated[
        Path | None, typer.Option(help="Where relative media paths start.", show_default="SOURCE's folder")
    ] = None,
    format_name: Annotated[
        FormatName | None, typer.Option("--format", case_sensitive=False, show_default="told from the fields")
    ] = None,
    instruction: Annotated[str | None, typer.Option(help="How to answer: each prompt's last line.")] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out rows that are faulty or whose media are missing.")
    ] = False,
) -> None:
    """Turn a published data set into ms-swift rows."""
    from swift_omni_grpo.tools.data.convert import convert_file
    from swift_omni_grpo.tools.data.reader import listing
    from swift_omni_grpo.utils.files import require_apart, write_whole

    source = source.expanduser()
    output = output.expanduser() if output else source.parent / f"{source.stem}.swift.jsonl"
    require_apart(output, source)
    if output.suffix not in (".jsonl", ".json"):
        raise ConfigError(f"ms-swift would not read {output} as JSON Lines. Give --output a name ending in .jsonl.")
    root = media_root.expanduser() if media_root else source.parent
    result = convert_file(source, root, format_name.value if format_name else None, instruction, skip_bad)
    write_whole(output, (json.dumps(row, ensure_ascii=False) + "\n" for row in result.rows))

    typer.echo(f"Wrote {len(result.rows)} rows from {result.format.title} to {output}. Train on them with:")
    typer.echo(f"  --dataset {shlex.quote(str(output))} --reward_funcs {result.rewards}")
    for variable in result.format.variables:
        typer.echo(f"  and {variable} in the environment")
    if result.left_out:
        typer.echo(f"Left out {len(result.left_out)} rows:\n{listing(result.left_out)}", err=True)
    if result.missing:
        typer.echo(
            f"Warning: the media of {len(result.missing)} of these rows are missing:\n{listing(result.missing)}\n"
            f"Relative paths start at {root.absolute()}. Change that with --media-root, "
            "or leave these rows out with --skip-bad.",
            err=True,
        )
