"""An in-memory LRU cache for the last few results of one process."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class Memo(Generic[T]):
    """A thread-safe LRU cache that computes each value once, however many threads ask for it."""

    def __init__(self, size_of: Callable[[T], int], most_bytes: int = 1 << 29, most_items: int = 64) -> None:
        self._size_of, self._most_bytes, self._most_items = size_of, most_bytes, most_items
        self._entries: OrderedDict[str, Future[T]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    def get(self, key: str, compute: Callable[[], T]) -> T:
        with self._lock:
            mine = key not in self._entries
            future = self._entries.setdefault(key, Future())
            self._entries.move_to_end(key)
        if mine:
            try:
                value = compute()
            except BaseException as error:
                self.forget(key)
                future.set_exception(error)
                raise
            self._keep(key, self._size_of(value))
            future.set_result(value)
        return future.result()

    def forget(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._sizes.pop(key, None)

    def _keep(self, key: str, size: int) -> None:
        """Record a new entry's size, and evict the oldest entries over the limits.

        The new entry stays whatever its size, since the rest of its group is about to ask for it.
        """
        with self._lock:
            if key in self._entries:
                self._sizes[key] = size
            for old in [name for name in self._entries if name in self._sizes and name != key]:
                if len(self._sizes) <= self._most_items and sum(self._sizes.values()) <= self._most_bytes:
                    break
                del self._entries[old], self._sizes[old]
