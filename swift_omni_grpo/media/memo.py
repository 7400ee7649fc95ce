"""An in-memory LRU cache for the last few results of one process."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_ENTRIES = 64


class Memo(Generic[T]):
    """A thread-safe LRU cache that computes each value once, however many threads ask for it."""

    def __init__(self, size_of: Callable[[T], int], most_bytes: int = 1 << 29) -> None:
        self._size_of, self._most_bytes = size_of, most_bytes
        self._entries: dict[str, Future[T]] = {}  # the most recently used last
        self._lock = threading.Lock()

    def get(self, key: str, compute: Callable[[], T]) -> T:
        """Return the value of `key`, from `compute` if it is not cached. An error is raised, and not cached."""
        with self._lock:
            is_new = key not in self._entries
            future = self._entries[key] = self._entries.pop(key, Future())
        if is_new:
            try:
                future.set_result(compute())
            except BaseException as error:
                self.forget(key)
                future.set_exception(error)
            self._evict(key)
        return future.result()

    def forget(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _evict(self, newest: str) -> None:
        """Evict the oldest entries over the limits. The newest stays, since its group is about to ask for it."""
        with self._lock:
            sizes = {key: self._size_of(entry.result()) for key, entry in self._entries.items() if entry.done()}
            for key in list(sizes):
                if key != newest and (len(sizes) > _MOST_ENTRIES or sum(sizes.values()) > self._most_bytes):
                    del self._entries[key], sizes[key]
