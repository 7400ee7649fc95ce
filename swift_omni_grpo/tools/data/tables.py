"""Reads CSV, TSV and .xlsx as spreadsheets save them.

A cell stays the text that was typed, so `007` and `NA` survive.
"""

import contextlib
import csv
import itertools
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.cells import literal
from swift_omni_grpo.tools.data.names import CONVERSATIONS, KINDS, ROLES, plain
from swift_omni_grpo.tools.data.reader import Problem, Row, text_lines

_SEPARATORS = ",\t;|"
_TITLE_LINES = 30
_KNOWN = {*CONVERSATIONS, *itertools.chain.from_iterable(ROLES.values())}
_NESTED = {*ROLES["options"], *CONVERSATIONS, "images", "videos", "audios", "timestamp", "path"}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_FILE_NAME = re.compile(rf"\w\.({'|'.join(KINDS)})\b", re.I)
Cells = tuple[int, list[str]]  # with the line on which they begin
Lines = Iterator[tuple[int, str]]


def table_rows(path: Path, mapped: Collection[str] = ()) -> Iterator[Row | Problem]:
    """Yield the rows of a CSV or TSV file.

    `mapped` are the user's names for columns, which help to tell the header from a title.
    """
    csv.field_size_limit(2**31 - 1)
    lines = text_lines(path)
    top = list(itertools.islice(lines, _TITLE_LINES))
    readings = [
        (line, separator, next(csv.reader([text], delimiter=separator, skipinitialspace=True), []))
        for line, text in top
        for separator in _SEPARATORS
    ]
    at, header = _header(path, [(line, [cell.strip() for cell in cells]) for line, _, cells in readings], mapped)
    line, separator, _ = readings[at]
    records = _records(path, itertools.chain(top[line:], lines), separator, len(header))
    yield from _rows(header, records, f"Quote text that holds {separator!r}")


def workbook_rows(path: Path, name: str | None, mapped: Collection[str]) -> Iterator[Row | Problem]:
    """Yield the rows of the sheet with this name, or of the only sheet that is not empty."""
    import openpyxl  # slow to import

    try:
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
            if not (filled := [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]):
                raise DataError(f"{path} holds no rows.")
            if name not in filled and (name or len(filled) > 1):
                raise DataError(f"{path} has the sheets {', '.join(filled)}. Choose one with --split.")
            rows = book[name or filled[0]].values
            lines = enumerate((["" if cell is None else str(cell).strip() for cell in row] for row in rows), 1)
            top = list(itertools.islice(lines, _TITLE_LINES))
            at, header = _header(path, top, mapped)
            below = itertools.chain(top[at + 1 :], lines)
            padded = ((line, cells + [""] * (len(header) - len(cells))) for line, cells in below)
            yield from _rows(header, padded, "Give each column a heading")
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx.") from error


def _rows(header: list[str], records: Iterable[Cells | Problem], remedy: str) -> Iterator[Row | Problem]:
    names = [name or f"column_{at}" for at, name in enumerate(header, 1)]
    nested = [name for name in header if plain(name) in _NESTED]
    least = max(at for at, name in enumerate(header, 1) if name)
    for record in records:
        if isinstance(record, Problem):
            yield record
            continue
        line, cells = record
        is_header = cells[1:] == header[1:] and cells[0].lstrip("\ufeff") == header[0]  # joined files repeat it
        if is_header or not any(cells):
            continue
        if any(cells[len(header) :]) or len(cells) < least:
            yield Problem(line, f"it has {len(cells)} cells under {len(header)} headings. {remedy}")
            continue
        values = {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in header}
        yield Row(line, values | {name: literal(values[name]) for name in nested})


def _header(path: Path, readings: list[Cells], mapped: Collection[str]) -> tuple[int, list[str]]:
    """Return the position and the cells of the first reading with the most of the usual names."""
    if not (filled := [cells for _, cells in readings if any(cells)]):
        raise DataError(f"{path} holds no rows.")
    known = _KNOWN | set(map(plain, mapped))
    at = max(range(len(readings)), key=lambda at: len(known & set(map(plain, readings[at][1]))))
    line, header = readings[at]
    if not known & set(map(plain, header)):
        raise DataError(
            f"{path} has no header with a usual name, such as audio, sentence or question; it begins "
            f"{','.join(filled[0])[:80]!r}. Add a header, or say what its columns are, as in --columns clip=audio."
        )
    names = [plain(name) for name in header if name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise DataError(f"{path}, line {line}: two columns are named {twice!r}. Rename one.")
    return at, header


def _records(path: Path, lines: Lines, separator: str, width: int) -> Iterator[Cells | Problem]:
    for line, text in lines:
        cells = text.rstrip("\n").split(separator)
        if separator in "\t|" and len(cells) == width:  # such files seldom quote, so a lone " is text
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        elif '"' in text:
            # A quoted cell may hold line breaks.
            rest = itertools.chain([text], (more for _, more in lines))
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:
                raise DataError(
                    f'{path}, line {line}: its quotes do not pair up ({error}). Within a quoted cell, write " twice.'
                ) from error
            if reader.line_num > 1 and _are_rows(separator.join(cells), separator, width):
                last = line + reader.line_num - 1
                yield Problem(line, f"a quote joins it to line {last}, but each line looks like a row. Pair its quotes")
                continue
        yield line, list(map(str.strip, cells))


def _are_rows(record: str, separator: str, width: int) -> bool:
    """Return whether the lines of one record each have a row's cells, and name a file if the first does."""
    texts = [text for text in record.split("\n") if text.strip()]
    has_cells = all(text.count(separator) >= width - 1 for text in texts)
    return has_cells and len(texts) > 1 and (not _FILE_NAME.search(texts[0]) or any(map(_FILE_NAME.search, texts[1:])))
