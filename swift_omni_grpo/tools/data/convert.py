"""Turns a published file into ms-swift rows."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av
from pydantic import ValidationError

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.formats import FORMATS, Format, Task
from swift_omni_grpo.tools.data.reader import Problem, Row, listing, read_rows

_URL = ("http://", "https://")
_CUT_NAME = re.compile(r"(_\d\d:\d\d:\d\d:\d{3}){2}\.\w+$")  # how Time-R1 names many of the clips that it has cut
_SLACK = 2.0  # seconds by which a cut may miss its marks, or a tenth of the clip if that is more
_TYPED_FROM = 1000  # rows from which ms-swift's loader learns the columns and their types


@dataclass
class Conversion:
    format: type[Format]
    rows: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[Problem] = field(default_factory=list)
    missing: list[Problem] = field(default_factory=list)  # rows that were kept without their media

    @property
    def rewards(self) -> str:
        kinds = {row["problem_type"] for row in self.rows}
        return self.format.rewards if kinds <= {self.format.problem_kind} else "omni_auto omni_format"


def convert_file(
    source: Path, media_root: Path, format_name: str | None = None, instruction: str | None = None, skip: bool = False
) -> Conversion:
    """With `skip`, rows that are faulty or lack their media are left out. Without it, a faulty row is an error."""
    rows = read_rows(source)
    result = Conversion(FORMATS[format_name] if format_name else _detect(source, rows))
    for row in rows:
        try:
            task = result.format.model_validate(row.values).task()
            converted = _swift_row(task, media_root, instruction)
        except ValueError as error:
            result.left_out.append(Problem(row.line, _cause(error)))
            continue
        files = [name for kind in task.media for name in converted[f"{kind}s"] if not name.startswith(_URL)]
        if absent := [name for name in files if not os.path.isfile(name)]:
            (result.left_out if skip else result.missing).append(Problem(row.line, f"no file {', '.join(absent)}"))
        if not (absent and skip):
            result.rows.append(converted)
    if not result.rows or (result.left_out and not skip):
        remedy = "Mend them, or leave them out with --skip-bad." if result.rows else "Check --format and --media-root."
        raise DataError(
            f"{len(result.left_out)} of the {len(rows)} rows in {source} cannot be converted from "
            f"{result.format.title}:\n{listing(result.left_out)}\nNothing was written. {remedy}"
        )
    _show_every_column_early(result.rows)
    return result


def _detect(source: Path, rows: list[Row]) -> type[Format]:
    """By the first row that has all the fields of just one format."""
    for row in rows:
        fitting = [kind for kind in FORMATS.values() if set(kind.required()) <= set(row.values)]
        if len(fitting) == 1:
            return fitting[0]
    first = rows[0]
    if "messages" in first.values:
        raise DataError(f"{source} holds ms-swift rows already. Give it to --dataset as it is.")
    needs = "\n".join(f"  {name}: {', '.join(kind.required())}" for name, kind in FORMATS.items())
    raise DataError(
        f"{source}, line {first.line}: the fields ({', '.join(list(first.values)[:20])}) do not tell the format. "
        f"Each needs these:\n{needs}\nRename the fields, or choose with --format."
    )


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    name = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    return f"it has no {name}" if first["type"] == "missing" else f"{name} is {first['input']!r:.60}. {first['msg']}"


def _swift_row(task: Task, media_root: Path, instruction: str | None) -> dict[str, Any]:
    files = {f"{kind}s": [_locate(name, media_root)] for kind, name in task.media.items()}
    lines = [task.question, *task.options, task.instruction if instruction is None else instruction]
    prompt = "".join(f"<{kind}>" for kind in task.media) + "\n".join(filter(None, lines))
    row: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}], **files}
    row |= {"solution": task.solution, "problem_type": task.problem_type}
    if task.options:
        row["options"] = task.options
    if task.duration:
        row["duration"] = task.duration
    if task.window and not _is_cut(files["videos"][0], *task.window):
        row["chat_template_kwargs"] = dict(zip(("video_start", "video_end"), task.window, strict=True))
    return row


def _locate(name: str, media_root: Path) -> str:
    if name.startswith(_URL):
        return name
    return os.path.abspath(media_root / os.path.expanduser(name.replace("\\", "/")))


def _is_cut(video: str, start: float, end: float) -> bool:
    """Time-R1's rows give the window whether or not the file has been cut to it. The file's length tells which."""
    if not os.path.isfile(video):
        return bool(_CUT_NAME.search(video))
    try:
        with av.open(video, metadata_errors="ignore") as container:
            length = (container.duration or 0) / av.time_base
    except av.FFmpegError as error:
        raise ValueError(f"{video} cannot be read ({error.strerror})") from error
    span = end - start
    if abs(length - span) <= min(abs(length - end), max(_SLACK, span / 10)):
        return True
    if length >= end - _SLACK:
        return False
    raise ValueError(f"{video} lasts {length:.1f} s, so it is neither the clip from {start} to {end} s nor its source")


def _show_every_column_early(rows: list[dict[str, Any]]) -> None:
    """ms-swift cannot load a file in which a column first appears late, so such a row moves to the top."""
    firsts: dict[str, int] = {}
    for index, row in enumerate(rows):
        for name in row:
            firsts.setdefault(name, index)
    if max(firsts.values()) >= _TYPED_FROM:
        for place, index in enumerate(sorted(set(firsts.values()))):
            rows.insert(place, rows.pop(index))
