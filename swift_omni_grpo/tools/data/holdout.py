"""Splits rows in two, so that no clip is on both sides."""

import contextlib
import hashlib
import os
import pickle
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.reader import Values
from swift_omni_grpo.tools.data.writing import write_rows

_SAMPLED = 1 << 16  # bytes


def write_split(rows: Iterable[Values], share: float, train: Path, held_out: Path) -> int:
    """Write about `share` of the rows to `held_out`, and the rest to `train`. Return how many were held out."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    with contextlib.closing(sqlite3.connect("")) as store:  # on disk, so that memory stays flat
        store.executescript("create table rows (clip, row); create table held (clip primary key)")
        linked = DisjointSet()  # clips that share a row must be on one side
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
        sizes, held = "select clip, count(*) as size from rows group by clip order by", 0
        smallest = store.execute(f"{sizes} size").fetchone()[1]
        if smallest == total:
            raise DataError("All the rows share one clip, so none can be held out. Leave --hold-out out.")
        for clip, size in store.execute(f"{sizes} clip"):
            if held + size <= max(smallest, min(round(share * total), total - 1)):
                store.execute("insert into held values (?)", (clip,))
                held += size
        for path, is_held in ((train, False), (held_out, True)):
            side = store.execute("select row from rows where (clip in held) = ? order by rowid", (is_held,))
            write_rows(path, (pickle.loads(row) for (row,) in side))
    return held


def _clips(row: Values) -> list[str]:
    """Return a row's recording, else its videos, else its audio and images, as `eval` does. Else its prompt."""
    files = row.get("videos") or [*row.get("audios", ()), *row.get("images", ())]
    return [row["recording"]] if row.get("recording") else list(map(str, files)) or [str(row["messages"])]


def _key(name: str) -> bytes:
    """Identify a file by its size and its middle, so that copies are one clip, and anything else by its name."""
    if not os.path.isfile(name):
        return hashlib.sha256(name.encode(errors="replace")).digest()[:16]
    try:
        with open(name, "rb") as file:
            file.seek(max(0, ((size := os.path.getsize(name)) - _SAMPLED) // 2))
            return hashlib.sha256(b"%d " % size + file.read(_SAMPLED)).digest()[:16]
    except OSError as error:
        raise DataError(f"{name} cannot be read: {error.strerror}. --hold-out needs it, to find copies.") from error
