"""Splits rows in two, so that no clip is on both sides."""

import contextlib
import hashlib
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from swift_omni_grpo.errors import DataError

_SAMPLED = 1 << 16  # bytes
Rows = Iterator[dict[str, Any]]


@contextlib.contextmanager
def split(rows: Iterable[dict[str, Any]], share: float) -> Iterator[tuple[Rows, Rows, int]]:
    """Yield the rows to train on, those held out, and how many those are. The same rows always split alike."""
    with contextlib.closing(sqlite3.connect("")) as store:  # on disk, so that memory stays flat
        store.execute("create table rows (clip, row)")
        linked = DisjointSet()
        for row in rows:
            first, *others = map(_key, _clips(row))
            for other in others:
                linked.add(first)
                linked.add(other)
                linked.merge(first, other)
            store.execute("insert into rows values (?, ?)", (first, pickle.dumps(row)))
        store.execute("create index by_clip on rows (clip)")
        store.executemany("update rows set clip = ? where clip = ?", ((linked[key], key) for key in linked))
        (total,) = store.execute("select count(*) from rows").fetchone()
        store.execute("create table held (clip primary key)")
        sizes, held = "select clip, count(*) as size from rows group by clip order by", 0
        for clip, size in store.execute(f"{sizes} clip"):
            if held + size <= min(round(share * total), total - 1):
                store.execute("insert into held values (?)", (clip,))
                held += size
        if not held:
            clip, held = store.execute(f"{sizes} size, clip").fetchone()
            store.execute("insert into held values (?)", (clip,))
        if held == total:
            raise DataError("All the rows share one clip, so none can be held out. Leave --hold-out out.")

        def side(is_held: bool) -> Rows:
            query = "select row from rows where (clip in held) = ? order by rowid"
            return (pickle.loads(row) for (row,) in store.execute(query, (is_held,)))

        yield side(False), side(True), held


def _clips(row: dict[str, Any]) -> list[str]:
    """Return a row's recording, else its videos, else its audio and images, as `eval` does. Else its prompt."""
    files = row.get("videos") or [*row.get("audios", ()), *row.get("images", ())]
    return [row["recording"]] if row.get("recording") else list(map(str, files)) or [str(row["messages"])]


def _key(name: str) -> bytes:
    """Identify a file by its size and its middle, so that copies are one clip, and anything else by its name."""
    content = name.encode(errors="replace")
    if os.path.isfile(name):
        try:
            with open(name, "rb") as file:
                file.seek(max(0, ((size := os.path.getsize(name)) - _SAMPLED) // 2))
                content = b"%d " % size + file.read(_SAMPLED)
        except OSError as error:
            raise DataError(f"{name} cannot be read: {error.strerror}. --hold-out needs it, to find copies.") from error
    return hashlib.sha256(content).digest()[:16]
