"""Streams one sheet of an .xlsx workbook through openpyxl."""

import contextlib
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

import openpyxl

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.reader import Problem, Row
from swift_omni_grpo.tools.data.tables import sheet_rows


def workbook_rows(path: Path, name: str | None, mapped: Collection[str]) -> Iterator[Row | Problem]:
    """Yield the rows of the sheet with this name, or of the only sheet that is not empty."""
    try:
        with contextlib.closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
            filled = [sheet.title for sheet in book.worksheets if any(map(any, sheet.values))]
            if not filled:
                raise DataError(f"{path} holds no rows.")
            if name not in filled and (name or len(filled) > 1):
                raise DataError(f"{path} has the sheets {', '.join(filled)}. Choose one with --split.")
            texts = (
                ["" if cell is None else str(cell).strip() for cell in row] for row in book[name or filled[0]].values
            )
            yield from sheet_rows(path, enumerate(texts, 1), mapped)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read as a workbook ({error}). Save it again as .xlsx.") from error
