"""Reads CSV, TSV and .xlsx as spreadsheets save them.

A cell stays the text that was typed, so `007` and `NA` survive.
"""

import contextlib
import csv
import datetime
import itertools
import re
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.cells import literal
from swift_omni_grpo.tools.data.names import CONVERSATIONS, KINDS, ROLE_OF, ROLES, snake_case
from swift_omni_grpo.tools.data.reader import Problem, Row, text_lines

_SEPARATORS = ",\t;|"
_TOP = 30  # lines among which the header is
_NESTED = {*ROLES["options"], *CONVERSATIONS, "images", "videos", "audios", "timestamp", "path"}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_FILE_NAME = re.compile(rf"\w\.({'|'.join(KINDS)})\b", re.I)
Record = tuple[int, list[str]]  # the line on which a row begins, and its cells


def table_rows(path: Path, mapped: Collection[str] = ()) -> Iterator[Row | Problem]:
    """Yield the rows of a CSV or TSV file. `mapped` are the user's names for columns, which help to find the header."""
    csv.field_size_limit(2**31 - 1)
    lines = text_lines(path)
    top = list(itertools.islice(lines, _TOP))
    cells = [next(csv.reader([text], delimiter=_separator(text), skipinitialspace=True)) for _, text in top]
    line, header = _header(path, cells, mapped)
    separator = _separator(top[line - 1][1])
    records = _records(path, itertools.chain(top[line:], lines), separator, len(header))
    yield from _rows(header, records, f"Quote text that holds {separator!r}")


def _separator(line: str) -> str:
    """Return one line's separator. Given more lines, the sniffer would be misled by titles and decimal commas."""
    sniffer = csv.Sniffer()
    sniffer.preferred = sorted(_SEPARATORS, key=line.count, reverse=True)
    try:
        return sniffer.sniff(line[:1000], _SEPARATORS).delimiter
    except csv.Error:  # the line is one cell
        return ","


def workbook_rows(path: Path, name: str | None, mapped: Collection[str]) -> Iterator[Row | Problem]:
    """Yield the rows of the sheet with this name, or of the only sheet that is not empty."""
    import openpyxl  # slow to import

    try:
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
            filled = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))] or book.sheetnames[:1]
            if name not in filled and (name or len(filled) > 1):
                raise DataError(f"{path} has the sheets {', '.join(filled)}. Choose one with --split.")
            rows = ([_as_shown(cell.value, cell.number_format) for cell in row] for row in book[name or filled[0]])
            line, header = _header(path, top := list(itertools.islice(rows, _TOP)), mapped)
            padded = (cells + [""] * (len(header) - len(cells)) for cells in itertools.chain(top[line:], rows))
            yield from _rows(header, enumerate(padded, line + 1), "Give each column a heading")
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx.") from error


def _as_shown(value: object, number_format: str) -> str:
    """Return a workbook's cell as its sheet shows it, but with all the 15 digits that a spreadsheet keeps."""
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).upper()
    if isinstance(value, int | float) and re.search(r'(?<!["\\])%', number_format):
        return f"{value * 100:.15g}%"
    if isinstance(value, int) and set(number_format) == {"0"}:
        return str(value).zfill(len(number_format))
    if isinstance(value, datetime.time) and "s" not in number_format:  # Excel takes a typed 1:02 for hours and minutes
        return f"{value.hour}:{value:%M}"
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()


def _rows(header: list[str], records: Iterator[Record | Problem], remedy: str) -> Iterator[Row | Problem]:
    """Yield each record's cells by their headings, or a Problem if they do not fit those."""
    names = [name or f"column_{at}" for at, name in enumerate(header, 1)]
    nested = [name for name in header if snake_case(name) in _NESTED]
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
        else:
            values = {name: cell for name, cell in zip(names, cells, strict=False) if cell or name in header}
            yield Row(line, values | {name: literal(values[name]) for name in nested})


def _header(path: Path, top: list[list[str]], mapped: Collection[str]) -> Record:
    """Return the first of a table's top lines that has the most of the usual names."""
    if not (first := next(filter(any, top), None)):
        raise DataError(f"{path} holds no rows.")
    known = {*CONVERSATIONS, *ROLE_OF, *map(snake_case, mapped)}
    line, header = max(enumerate(top, 1), key=lambda record: len(known.intersection(map(snake_case, record[1]))))
    if known.isdisjoint(names := [snake_case(name) for name in header if name.strip()]):
        raise DataError(
            f"{path} has no header with a usual name, such as audio, sentence or question; it begins "
            f"{','.join(first)[:80]!r}. Add a header, or say what its columns are, as in --columns clip=audio."
        )
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise DataError(f"{path}, line {line}: two columns are named {twice!r}. Rename one.")
    return line, list(map(str.strip, header))


def _records(path: Path, lines: Iterator[tuple[int, str]], separator: str, width: int) -> Iterator[Record | Problem]:
    """Split the lines below a header of `width` cells."""
    for line, text in lines:
        cells = text.rstrip("\n").split(separator)
        if separator in "\t|" and len(cells) == width:  # such files seldom quote, so a lone " is text
            cells = [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
        elif '"' in text:
            rest = itertools.chain([text], (more for _, more in lines))  # a quoted cell may hold line breaks
            reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
            except csv.Error as error:
                remedy = 'Within a quoted cell, write " twice.'
                raise DataError(f"{path}, line {line}: its quotes do not pair up ({error}). {remedy}") from error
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
