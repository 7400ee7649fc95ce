"""Streams JSON or JSON Lines, whatever the file's name, and remembers the line on which each row begins."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from swift_omni_grpo.errors import DataError

SPACE = re.compile(r"[ \t\n\ufeff]*")  # Files joined with `cat` keep their byte order marks.
DECODER = json.JSONDecoder()
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK = 1 << 16
_LONGEST_TOKEN = 16  # an error this near the end of what has been read may be a cut literal or escape


@dataclass(frozen=True)
class Row:
    """One row of a source, with its place there."""

    line: int  # in a source without lines, its number
    values: dict[str, Any]
    index: int = 0  # among the source's rows, which may share a line


@dataclass(frozen=True)
class Problem:
    """Why the row on one line cannot be used."""

    line: int
    cause: str


def listing(problems: Sequence[Problem], most: int = 5, total: int | None = None) -> str:
    """Return the first `most` problems, one a line. `total` counts all, where only the first have been kept."""
    lines, more = (
        [f"  line {problem.line}: {problem.cause}" for problem in problems[:most]],
        (total or len(problems)) - most,
    )
    return "\n".join(lines + [f"  and {more} more"] * (more > 0))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Open a text file so that bytes that are not UTF-8 come through, and `decoded` can name their line."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error


def decoded(text: str, path: Path, first_line: int) -> str:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise DataError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 (in Excel, CSV UTF-8).")
    return text


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    with opened(path) as file:
        yield from ((number, decoded(line, path, number)) for number, line in enumerate(file, 1))


def json_rows(path: Path) -> Iterator[Row]:
    """Raises DataError with the line and the cause."""
    with opened(path) as file:
        yield from _Reader(path, file).rows()


def read_rows(path: Path) -> list[Row]:
    """Return a JSON file's rows, or raise DataError if it has none."""
    if rows := list(json_rows(path)):
        return rows
    raise DataError(f"{path} holds no rows.")


class _Reader:
    """Steps over the brackets and commas between rows. `json` reads the rows themselves."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self.file, self.text, self.at, self.line = path, file, "", 0, 1
        self.count = 0  # of the rows read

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
        if self._peek() != "{":
            found = self.text[self.at : self.at + 30].partition("\n")[0]
            raise self._error(f"expected a row in {{braces}}, found {found!r}. The file must be JSON or JSON Lines.")
        while True:
            try:
                values, end = DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self.text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_on()):
                    line = self.line + self.text.count("\n", self.at, error.pos)
                    cause = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
                    raise self._error(f"this row is not valid JSON ({cause}).") from error
            except (ValueError, RecursionError) as error:
                raise self._error(f"this row cannot be read ({error}).") from error
        row = Row(self.line, values)
        self._move_to(end)
        self.count += 1
        return row

    def _read_on(self) -> bool:
        """Read at least as much again as is left, so that a long row takes linear time. Return False at the end."""
        left = self.text[self.at :]
        if more := self.file.read(max(_CHUNK, len(left))):
            self.text, self.at = decoded(left + more, self.path, self.line), 0
        return bool(more)

    def _peek(self) -> str:
        if self.text.startswith("{", self.at):
            return "{"
        while space := SPACE.match(self.text, self.at):
            self._move_to(space.end())
            if self.at < len(self.text) or not self._read_on():
                break
        return self.text[self.at : self.at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self.at += found
        return found

    def _move_to(self, end: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, end), end

    def _error(self, cause: str) -> DataError:
        row = f" It is row {self.count + 1}." * (self.count >= self.line)  # where rows share lines
        return DataError(f"{self.path}, line {self.line}: {cause}{row}")
