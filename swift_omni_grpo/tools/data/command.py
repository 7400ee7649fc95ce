"""Defines the command line of `omni-grpo convert`, and the importer's options that `eval` shares."""

from pathlib import Path
from typing import Annotated

import typer

SOURCES = "JSON, CSV, TSV, .xlsx, Parquet or tar shards, a folder, or a Hub id."
Split = Annotated[str | None, typer.Option(help="Which one, if the source has several. Of a workbook, the sheet.")]
Subset = Annotated[str | None, typer.Option(help="A Hub data set's configuration, such as a language.")]
Columns = Annotated[str | None, typer.Option(help="Roles for columns with unusual names: clip=audio,words=transcript.")]
MediaRoot = Annotated[
    Path | None, typer.Option(help="Where relative media paths start.", show_default="the source's folder")
]
Instruction = Annotated[str | None, typer.Option(help="How to answer: each prompt's last line.")]
Task = Annotated[
    str | None,
    typer.Option(
        help="choice, yes-no, number, label, transcription, translation, caption, span, box, point or free-text.",
        show_default="the only one that the rows allow",
    ),
]
FORMAT_NAMES = "avqa-r1-6k, r1-aqa, r1-omni, time-r1, mmau, mmar, daily-omni or tvgbench."
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result. An input is never replaced.")]


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write.", show_default="SOURCE's name, in .swift.jsonl"),
    ] = None,
    split: Split = None,
    subset: Subset = None,
    task: Task = None,
    columns: Columns = None,
    media_root: MediaRoot = None,
    format_name: Annotated[
        str | None, typer.Option("--format", help=FORMAT_NAMES, show_default="told from the fields")
    ] = None,
    instruction: Instruction = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out rows that are faulty or whose media are missing.")
    ] = False,
    hold_out: Annotated[
        float | None,
        typer.Option(help="The share of rows for NAME.held_out.jsonl, such as 0.1. No clip is in both files."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a table, a speech corpus, a folder, a Hub data set or a benchmark into ms-swift rows."""
    from swift_omni_grpo.tools.data.export import Export
    from swift_omni_grpo.tools.data.names import read_columns
    from swift_omni_grpo.tools.data.request import Request

    root = str(media_root.expanduser()) if media_root else None
    request = Request(source, split, subset, read_columns(columns), root, format_name, instruction, task)
    output = output.expanduser() if output else _beside(Path(source).expanduser(), split)
    Export(request, output, hold_out, skip_bad=skip_bad, overwrite=overwrite).run()


def _beside(source: Path, split: str | None) -> Path:
    """Return the default output path: beside the source, or in the working folder for a Hub id or a pattern."""
    name = ".".join(filter(None, [source.absolute().stem.strip("*-_") or "rows", split, "swift.jsonl"]))
    return source.absolute().parent / name if source.exists() else Path(name)
