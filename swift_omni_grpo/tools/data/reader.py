"""Reads JSON or JSON Lines, whatever the file's name, and remembers the line on which each row begins."""

import bisect
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import DataError

SPACE = re.compile(r"[ \t\n\ufeff]*")  # Files joined with `cat` keep their byte order marks.
DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Row:
    line: int
    values: dict[str, Any]


@dataclass(frozen=True)
class Problem:
    line: int
    cause: str


def listing(problems: Sequence[Problem], most: int = 5) -> str:
    lines = [f"  line {problem.line}: {problem.cause}" for problem in problems[:most]]
    return "\n".join(lines + ([f"  and {len(problems) - most} more"] if len(problems) > most else []))


def read_rows(path: Path) -> list[Row]:
    """The file's rows: at least one, or a DataError with the line and the cause."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from error
    rows = list(_Reader(path, text).rows())
    if not rows:
        raise DataError(f"{path} holds no rows.")
    return rows


class _Reader:
    """Steps over the brackets and commas between rows. `json` reads the rows themselves."""

    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text, self.at = path, text, 0
        self.breaks = [match.start() for match in re.finditer("\n", text)]

    def rows(self) -> Iterator[Row]:
        while self._peek():
            if self._take("["):
                yield from self._array()
            else:
                yield self._row()

    def _array(self) -> Iterator[Row]:
        while not self._take("]"):
            if not self._peek():
                raise self._error("the file ends before its closing ]. Was it cut short?")
            yield self._row()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._error("a comma is missing between two rows.")

    def _row(self) -> Row:
        line = self._line()
        if self._peek() != "{":
            found = self.text[self.at : self.at + 30].partition("\n")[0]
            raise self._error(f"expected a row in {{braces}}, found {found!r}. The file must be JSON or JSON Lines.")
        try:
            values, self.at = DECODER.raw_decode(self.text, self.at)
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise self._error(f"this row is not valid JSON ({error.msg.removesuffix(' at')} at {place}).") from error
        except (ValueError, RecursionError) as error:
            raise self._error(f"this row cannot be read ({error}).") from error
        return Row(line, values)

    def _peek(self) -> str:
        if space := SPACE.match(self.text, self.at):
            self.at = space.end()
        return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.at += found
        return found

    def _line(self) -> int:
        return bisect.bisect_left(self.breaks, self.at) + 1

    def _error(self, cause: str) -> DataError:
        return DataError(f"{self.path}, line {self._line()}: {cause}")
