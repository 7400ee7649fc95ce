"""CSV and TSV as spreadsheets save them. A cell stays the text that was typed, so `007` and `NA` survive."""

import ast
import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.names import CONVERSATIONS, ROLES, plain
from swift_omni_grpo.tools.data.reader import Problem, Row, text_lines

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30
_KNOWN = {*CONVERSATIONS, *itertools.chain.from_iterable(ROLES.values())}
_NESTED = {*ROLES["options"], *CONVERSATIONS, "images", "videos", "audios", "timestamp", "path"}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
Lines = Iterator[tuple[int, str]]


def table_rows(path: Path, mapped: Collection[str] = ()) -> Iterator[Row | Problem]:
    """`mapped` are the user's names for columns, which help to tell the header from a title."""
    csv.field_size_limit(2**31 - 1)
    lines = text_lines(path)
    top = list(itertools.islice(lines, _TITLE_LINES))
    at, separator, header = _header(path, top, _KNOWN | set(map(plain, mapped)))
    for line, cells in _records(path, itertools.chain(top[at + 1 :], lines), separator, len(header)):
        if not any(cells) or [cell.lstrip("\ufeff") for cell in cells] == header:  # files that were joined repeat it
            continue
        if any(cells[len(header) :]) or len(cells) < len(_trimmed(header)):
            yield Problem(
                line, f"it has {len(cells)} cells under {len(header)} headings. Quote text that holds {separator!r}"
            )
        else:
            yield Row(line, {name: _value(name, cell) for name, cell in zip(header, cells, strict=False) if name})


def _header(path: Path, top: list[tuple[int, str]], known: set[str]) -> tuple[int, str, list[str]]:
    """The first line with the most of the usual names."""
    readings = [
        (
            at,
            separator,
            [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])],
        )
        for at, (_, text) in enumerate(top)
        for separator in _SEPARATORS
    ]
    if not any(any(cells) for *_, cells in readings):
        raise DataError(f"{path} holds no rows.")
    at, separator, header = max(readings, key=lambda reading: len(known & set(map(plain, reading[2]))))
    if not known & set(map(plain, header)):
        raise DataError(
            f"{path} has no header with a usual name, such as audio, sentence or question; it begins "
            f"{top[0][1].strip()[:80]!r}. Add a header, or say what its columns are, as in --columns clip=audio."
        )
    names = [plain(name) for name in header if name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise DataError(f"{path}, line {top[at][0]}: two columns are named {twice!r}. Rename one.")
    return at, separator, header


def _trimmed(header: list[str]) -> list[str]:
    return header if header[-1] else _trimmed(header[:-1])


def _records(path: Path, lines: Lines, separator: str, width: int) -> Iterator[tuple[int, list[str]]]:
    for line, text in lines:
        cells = text.rstrip("\n").split(separator)
        if separator in "\t|" and len(cells) == width:  # such files seldom quote, so a lone " is text
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        elif '"' in text:
            rest = itertools.chain([text], (more for _, more in lines))  # a quoted cell may hold line breaks
            try:
                cells = next(csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True))
            except csv.Error as error:
                raise DataError(
                    f'{path}, line {line}: its quotes do not pair up ({error}). Within a quoted cell, write " twice.'
                ) from error
        yield line, [cell.strip() for cell in cells]


def _value(name: str, cell: str) -> Any:
    """A list or a record, as JSON or as pandas writes it. What is neither stays text, which its reader then refuses."""
    if plain(name) in _NESTED and cell.startswith(("[", "{")) and not re.search(r"'\s+['\"]", cell):
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError):
                continue
    return cell
