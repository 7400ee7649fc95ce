"""Reads lists, times, spans, boxes and numbers from cells. Each reader raises ValueError with the cause."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

_TIME = re.compile(r"(\d+:){0,2}\d*[.,]?\d+([eE][-+]?\d+)?")
_RANGE = re.compile(r"([\d:.]+) ?s? ?(?:-|\u2013|to) ?([\d:.]+) ?s?")
_NUMERAL = re.compile(r"\d[\d.,]*\d")
_GROUPED = {
    ".": re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?"),
    ",": re.compile(r"(?:[1-9]\d{0,2}(?:\.\d{3})+|\d+)(?:,\d+)?"),
}


def literal(cell: object) -> Any:
    """Return the list or record that a cell holds, as JSON or as pandas writes it. Other cells stay as they are."""
    # NumPy prints lists without commas, and Python would join their items into one.
    if isinstance(cell, str) and cell.startswith(("[", "{", "(")) and not re.search(r"'\s+['\"]", cell):
        for parse in (json.loads, ast.literal_eval):
            try:
                if isinstance(value := parse(cell), list | tuple | dict):
                    return value
            except (ValueError, SyntaxError, TypeError):
                continue
    return cell


def parses(read: Callable[..., object], *args: object, **options: object) -> bool:
    """Return whether `read` takes these arguments without a ValueError."""
    try:
        read(*args, **options)
    except ValueError:
        return False
    return True


def seconds(name: str, cell: object) -> float | None:
    """Return a time given as a number, with a decimal comma too, or as on a clock. 1,250 could be two numbers."""
    text = "" if cell is None else str(cell).strip()
    if not text:
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) or not _TIME.fullmatch(text):
        raise ValueError(f"its {name} is {text!r:.40}. Write seconds, as 1.25 or 0:01.25")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def spans(cell: object) -> list[tuple[float, float]]:
    """Return the spans of `[start, end]`, of a list of those, or of `start to end`."""
    ranged = isinstance(cell, str) and _RANGE.fullmatch(cell.strip())
    found = []
    for pair in [ranged.groups()] if ranged else _groups(cell, 2, "span [start, end]"):
        start, end = (seconds("span", time) for time in pair)
        if start is None or end is None or end <= start:
            raise ValueError(f"its span must end after it starts, and is {cell!r:.60}")
        found.append((start, end))
    return sorted(found)


def boxes(cell: object, *, sized: bool = False) -> list[list[float]]:
    """Return the corners of a box, or of a list of boxes. With `sized`, a box is `[x, y, width, height]`."""
    found = []
    for group in _groups(cell, 4, "box of four numbers"):
        left, top, right, bottom = (float(str(number)) for number in group)
        box = [left, top, left + right, top + bottom] if sized else [left, top, right, bottom]
        if not (all(map(math.isfinite, box)) and left < box[2] and top < box[3]):
            raise ValueError(f"its box {cell!r:.60} has no area as {'[x, y, w, h]' if sized else '[x1, y1, x2, y2]'}")
        found.append([int(number) if number.is_integer() else round(number, 6) for number in box])
    return found


def _groups(cell: object, size: int, what: str) -> list[Any]:
    """Return the groups of `size` items in a cell that holds one such group, or a list of them."""
    value = literal(cell)
    if isinstance(value, str) and size == 4:
        value = re.split(r"[,;\s]+", value.strip("[]() "))
    if isinstance(value, list | tuple) and value:
        groups = list(value) if isinstance(value[0], list | tuple) else [value]
        if all(isinstance(group, list | tuple) and len(group) == size for group in groups):
            return groups
    raise ValueError(f"{cell!r:.60} is no {what}")


def decimal_mark(cells: Iterable[object]) -> str:
    """Return the decimal mark that a column's numbers show, or an empty string if they show none or both."""
    numerals = [numeral for cell in cells for numeral in _NUMERAL.findall(str(cell))]
    shown = {marks[0] for numeral in numerals if len(marks := _marks(numeral)) == 1}
    return shown.pop() if len(shown) == 1 else ""


def _marks(numeral: str) -> list[str]:
    """Return each decimal mark with which a numeral is well formed."""
    return [mark for mark, form in _GROUPED.items() if form.fullmatch(numeral)]


def number(text: str, mark: str) -> str:
    """Return the text with decimal points and no thousands separators. `mark` is its column's decimal mark."""

    def rewrite(match: re.Match[str]) -> str:
        marks = _marks(numeral := match[0])
        if not marks:
            raise ValueError(f"its answer {text!r:.40} is not one number")
        if len(marks) == 2 and (("," in numeral and mark != ".") or ("." in numeral and mark == ",")):
            whole, decimal = re.sub(r"\D", "", numeral), numeral.replace(",", ".") + "0"
            raise ValueError(f"its answer {numeral} can be two numbers. Write {whole}, or {decimal}")
        return numeral.replace(",", "") if marks[0] == "." else numeral.replace(".", "").replace(",", ".")

    return _NUMERAL.sub(rewrite, text) if "," in text or "." in text else text
