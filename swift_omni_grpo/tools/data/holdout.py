"""Splits rows in two, so that no clip is on both sides."""

import contextlib
import hashlib
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from swift_omni_grpo.errors import DataError

Rows = Iterator[dict[str, Any]]


@contextlib.contextmanager
def split(rows: Iterable[dict[str, Any]], share: float, root: str) -> Iterator[tuple[Rows, Rows, int]]:
    """Yield the rows to train on, those held out, and how many those are. The same rows always split alike."""
    with contextlib.closing(sqlite3.connect("")) as store:  # on disk, so that memory stays flat
        store.execute("create table rows (clip, row)")
        linked = DisjointSet()
        for row in rows:
            first, *others = (_key(name.removeprefix(root)) for name in _clips(row))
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
            if held + size / 2 < share * total and held + size < total:  # it brings the share nearer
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
    """Return what no row on the other side may share: its recording and its files, or else its prompt."""
    files = [item for column in ("images", "videos", "audios") for item in row.get(column, ())]
    names = [row["recording"]] if row.get("recording") else []
    return names + [item[0] if isinstance(item, list) else item for item in files] or [str(row["messages"])]


def _key(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()[:16]
