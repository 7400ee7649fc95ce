"""Defines a source and its rows, and streams text, JSON and JSON Lines with the line on which each row begins."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from swift_omni_grpo.errors import DataError

_BETWEEN_ROWS = re.compile(r"[\[\], \t\n\ufeff]*")  # Files joined with `cat` keep their byte order marks.
_UNDECODED = re.compile("[\udc80-\udcff]")
_CHUNK = 1 << 16
_LONGEST_TOKEN = 16  # an error this near the end of what has been read may be a cut literal or escape
Values = dict[str, Any]  # the cells of one row, by their columns


@dataclass
class Row:
    """One row of a source, with its place there."""

    line: int  # in a source without lines, its number
    values: Values
    index: int = 0  # among the source's rows, which may share a line


@dataclass(frozen=True)
class Problem:
    """Why the row on one line cannot be used."""

    line: int
    cause: str


@dataclass(frozen=True)
class Source:
    """An opened source of rows, whatever its file format."""

    name: str
    root: Path  # where its relative paths start
    rows: Callable[[], Iterator[Row | Problem]]  # from the first, at each call
    files: Sequence[Path] = ()  # those on this machine from which its rows are read
    kinds: dict[str, str] = field(default_factory=dict)  # columns that it declares to be audio, image or video
    classes: dict[str, list[str]] = field(default_factory=dict)  # and the labels that it declares


@dataclass
class Tally:
    """Counts problems of one kind, and keeps the first five."""

    count: int = 0
    first: list[Problem] = field(default_factory=list)

    def add(self, problem: Problem) -> None:
        self.count += 1
        self.first = [*self.first, problem][:5]

    def __str__(self) -> str:
        return listing(self.first, total=self.count)


def listing(problems: Sequence[Problem], most: int = 5, total: int | None = None) -> str:
    """Return the first `most` problems, one a line. `total` counts all, where only the first have been kept."""
    lines = [f"  line {problem.line}: {problem.cause}" for problem in problems[:most]]
    more = (total or len(problems)) - most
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
    """Return text from `opened`, or raise DataError with the first line that is not UTF-8."""
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise DataError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8 (in Excel, CSV UTF-8).")
    return text


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line of a UTF-8 file with its number."""
    with opened(path) as file:
        yield from ((number, decoded(line, path, number)) for number, line in enumerate(file, 1))


def json_rows(path: Path) -> Iterator[Row]:
    """Yield the rows of JSON Lines or of JSON arrays, or raise DataError with the line and the cause.

    `raw_decode` parses each row, and this only refills its buffer and counts lines. ijson would tell no line, and
    refuses the NaN that Python writes, and integers of over 64 bits.
    """
    decode, text, at = json.JSONDecoder().raw_decode, "", 0
    line, count, depth = 1, 0, 0  # at that place in the text: its line, the rows before it, and the open arrays

    def refusal(cause: str) -> DataError:
        row = f" It is row {count + 1}." * (count >= first)  # where rows share lines
        return DataError(f"{path}, line {first}: {cause}{row}")

    with opened(path) as file:
        while gap := _BETWEEN_ROWS.match(text, at):
            start, first = gap.end(), line + gap[0].count("\n")
            inside = depth + gap[0].count("[") - gap[0].count("]")
            if start < len(text) and text[start] != "{":
                found = text[start : start + 30].partition("\n")[0]
                raise refusal(f"expected a row in {{braces}}, found {found!r}. The file must be JSON or JSON Lines.")
            try:
                values, end = decode(text, start)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(text) - _LONGEST_TOKEN or error.msg.startswith("Unterminated")
                if is_cut and (more := file.read(max(_CHUNK, len(text) - at))):  # doubling keeps a long row linear
                    text, at = decoded(text[at:] + more, path, line), 0
                    continue
                if start < len(text):
                    faulty = line + text.count("\n", at, error.pos)
                    cause = f"{error.msg.removesuffix(' at')} at line {faulty}, column {error.colno}"
                    raise refusal(f"this row is not valid JSON ({cause}).") from error
                if inside > 0:
                    raise refusal("the file ends before its closing ]. Was it cut short?") from None
                return
            except (ValueError, RecursionError) as error:
                raise refusal(f"this row cannot be read ({error}).") from error
            if depth > 0 and not gap[0].strip():
                raise refusal("a comma is missing between two rows.")
            yield Row(first, values)
            at, line, count, depth = end, first + text.count("\n", start, end), count + 1, inside


def read_rows(path: Path) -> list[Row]:
    """Return a JSON file's rows, or raise DataError if it has none."""
    if rows := list(json_rows(path)):
        return rows
    raise DataError(f"{path} holds no rows.")
