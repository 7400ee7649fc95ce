"""`omni-grpo convert`, and the options of the importer that `eval` shares."""

import shlex
import shutil
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from swift_omni_grpo.errors import DataError


class FormatName(str, Enum):
    avqa_r1_6k = "avqa-r1-6k"
    r1_aqa = "r1-aqa"
    r1_omni = "r1-omni"
    time_r1 = "time-r1"
    mmau = "mmau"
    mmar = "mmar"
    daily_omni = "daily-omni"
    tvgbench = "tvgbench"


SOURCES = "JSON, CSV, TSV, Parquet or tar shards, a folder, or a Hub id."
Split = Annotated[str | None, typer.Option(help="Which one, if the source has several.")]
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
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result. An input is never replaced.")]


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write.", show_default="SOURCE's name, in .swift.jsonl"),
    ] = None,
    split: Split = None,
    subset: Subset = None,
    columns: Columns = None,
    media_root: MediaRoot = None,
    format_name: Annotated[
        FormatName | None, typer.Option("--format", case_sensitive=False, show_default="told from the fields")
    ] = None,
    instruction: Instruction = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave out rows that are faulty or whose media are missing.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn a table, a speech corpus, a folder, a Hub data set or a benchmark into ms-swift rows."""
    from swift_omni_grpo.tools.data.convert import Conversion, Request, Tally, source_files
    from swift_omni_grpo.tools.data.names import read_columns, require_present
    from swift_omni_grpo.tools.data.reader import Problem
    from swift_omni_grpo.tools.data.writing import media_folder, require_loadable, write_rows
    from swift_omni_grpo.utils.files import require_free

    output = output.expanduser() if output else _beside(Path(source).expanduser(), split)
    root = str(media_root.expanduser()) if media_root else None
    request = Request(
        source, split, subset, read_columns(columns), root, format_name and format_name.value, instruction
    )
    require_free(output, source_files(request), overwrite=overwrite)
    require_loadable(output)
    conversion, left_out, written = Conversion(request, folder := media_folder(output)), Tally(), 0
    layout = conversion.layout
    require_present(request.columns, layout.present)
    if layout.has_messages:
        raise DataError(f"{source} holds ms-swift rows already. Give it to --dataset as it is.")

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal written
        for row in conversion.converted(strict=skip_bad):
            if isinstance(row, Problem):
                left_out.add(row)
            else:
                written += 1
                yield row.values
        if not written or (left_out.count and not skip_bad):
            remedy = "Mend them, or leave them out with --skip-bad." if written else "Check --columns and --media-root."
            raise DataError(
                f"{left_out.count} of the {written + left_out.count} rows in {source} cannot be converted from "
                f"{layout.title}:\n{left_out}\nNothing was written. {remedy}"
            )

    is_new = not folder.exists()
    try:
        write_rows(output, rows())
    except BaseException:
        if is_new and folder.exists():
            shutil.rmtree(folder)
        raise
    typer.echo(f"Wrote {written} rows from {layout.title} to {output}. Train on them with:")
    typer.echo(f"  --dataset {shlex.quote(str(output))} --reward_funcs {conversion.rewards}")
    for variable in conversion.variables:
        typer.echo(f"  and {variable} in the environment")
    if conversion.files.written:
        typer.echo(f"Their embedded media and cut sounds are in {folder}.")
    if left_out.count:
        typer.echo(f"Left out {left_out.count} rows:\n{left_out}", err=True)
    for warning in conversion.warnings():
        typer.echo(f"Warning: {warning}", err=True)


def _beside(source: Path, split: str | None) -> Path:
    """For a Hub id or a pattern, in the working folder."""
    name = ".".join(filter(None, [source.absolute().stem.strip("*-_") or "rows", split, "swift.jsonl"]))
    return source.absolute().parent / name if source.exists() else Path(name)
