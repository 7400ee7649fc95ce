"""Defines `Span`, the part of a file that a tool has fetched, and how a row names it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

_MARK = "#span="


@dataclass(frozen=True)
class Span:
    """A time range or a crop of a file, with the size at which the model gets it.

    A row names it after the file, as a URL's fragment, so a request stays small and every process reads the same data.
    """

    start: float | None = None  # seconds since `origin`; None in an image
    end: float | None = None
    origin: float = 0.0  # the file's time at which the row's clip begins
    box: tuple[float, ...] | None = None  # left, top, right and bottom, as shares of the sides
    frames: int = 1
    pixels: int = 0  # in each frame, at most
    least: tuple[int, ...] = (0, 0)  # the height and width of the prompt's frames, which a span's do not fall below

    def of(self, item: str) -> str:
        """Return the name of this span of a row's media `item`."""
        given = {name: value for name, value in asdict(self).items() if value != getattr(Span, name)}
        return item + _MARK + json.dumps(given, separators=(",", ":"))

    @property
    def window(self) -> tuple[float, float]:
        """Return the start and the end in the file's time."""
        start = self.start or 0.0
        return self.origin + start, self.origin + (start if self.end is None else self.end)


def split(item: Any) -> tuple[Any, dict[str, Any] | None]:
    """Return a media item without its span, and that span's fields or None."""
    if not (isinstance(item, str) and item.endswith("}") and _MARK + "{" in item):
        return item, None
    file, _, fields = item.rpartition(_MARK)
    return file, json.loads(fields)
