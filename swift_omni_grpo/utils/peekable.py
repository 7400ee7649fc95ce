"""Looks ahead in an iterator without consuming it."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any


class Peekable:
    """An iterator over `source` whose coming items can be read in advance."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self._read: deque[Any] = deque()

    def __iter__(self) -> "Peekable":
        return self

    def __next__(self) -> Any:
        return self._read.popleft() if self._read else next(self.source)

    def peek(self, count: int) -> list[Any]:
        """Return the next `count` items, or all that are left."""
        self._read.extend(itertools.islice(self.source, max(count - len(self._read), 0)))
        return list(self._read)[:count]
