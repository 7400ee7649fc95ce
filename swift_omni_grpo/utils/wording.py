"""Formats pieces of messages for the user."""

import difflib
from collections.abc import Iterable, Mapping, Sequence


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith("s") else "s")


def suggestion(word: str, known: Iterable[str], otherwise: str) -> str:
    """Return "Did you mean ...?" with the `known` word that is closest to `word`, or else `otherwise`."""
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else otherwise


def some_of(rows: Sequence[str], conjunction: str) -> str:
    """Join the first three descriptions and a count of the rest. The event's record has them all."""
    return f" {conjunction} ".join([*rows[:3], *([f"{len(rows) - 3} more"] if len(rows) > 3 else [])])


def shorten(value: object, most: int) -> str:
    """Return `value` as about `most` characters, cut in the middle since a completion's answer is at its end."""
    text = str(value)
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters …] {text[-(most // 2) :]}"


def on_and_off(causes: Mapping[str, str | None], indent: str = "") -> str:
    """Return a line for each name, which is off if it has a cause."""
    lines = (f"off  {name}, because of {cause}" if cause else f"on   {name}" for name, cause in causes.items())
    return "\n".join(indent + line for line in lines)
