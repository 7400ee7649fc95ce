"""Defines the command line of `omni-grpo report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    output_dir: Annotated[Path, typer.Argument(help="A run's folder. Of several v0-... folders, the newest is taken.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to write. By default, report.html in the run.")
    ] = None,
    groups: Annotated[int, typer.Option(min=0, help="How many sample groups to show, from across the run.")] = 6,
    media: Annotated[bool, typer.Option(help="Put the samples' frames and audio in the page.")] = True,
    fetch_urls: Annotated[bool, typer.Option("--fetch-urls", help="Download samples' media that are URLs.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a file that is no report.")] = False,
) -> None:
    """Write one self-contained HTML page on a run, whether it has finished, is running or has crashed."""
    from swift_omni_grpo.tools.report.page import write_report

    written = write_report(output_dir, output, groups=groups, media=media, fetch_urls=fetch_urls, overwrite=overwrite)
    for line in (f"{written.status.title}. {written.status.text}", *written.notes):
        typer.echo(line.encode(errors="backslashreplace").decode(), err=True)
    typer.echo(written.path)
