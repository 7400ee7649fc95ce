"""Pairs the rows of two results, and refuses results of different data."""

import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.files import URL
from swift_omni_grpo.tools.data.reader import Row
from swift_omni_grpo.tools.evaluation.identity import media_items, source_rows
from swift_omni_grpo.tools.evaluation.results import CONVERTED, Record, row_record

Pair = tuple[Record, Record]
_REMEDY = "Evaluate both on one data set."


def pair_rows(first: Record, second: Record) -> tuple[list[Pair], list[str]]:
    """Return the pairs, in which each row has the columns and the clip that either knows, and notes for the user."""
    sides, notes = [], []
    for letter, record in (("A", first), ("B", second)):
        try:
            sides.append(record["rows"] if "user_text" in record["rows"][0] else _with_checksums(record))
        except DataError as error:
            sides.append(record["rows"])
            if "prompt" not in record["rows"][0]:
                notes.append(f"{letter} is of an earlier release, and its prompts and media were not checked: {error}")
    place = next((name for name in ("id", "index") if all(_is_unique(rows, name) for rows in sides)), "line")
    pairs = _match(sides, lambda row: str(row[place]))
    if notes:
        _require_same_source(first, second)
        _require_alike(pairs, place, ["solution"])
    else:
        instructions = [record.get("importer", {}).get("instruction") for record in (first, second)]
        content = ["solution", "prompt" if instructions[0] == instructions[1] else "question", "media"]
        by_place, pairs = pairs, _match(sides, lambda row: json.dumps([row[name] for name in content]))
        taken = {id(row) for pair in pairs for row in pair}
        # Places mean nothing where a subset has numbered its rows anew. Sets that merely overlap share few rows.
        if all(a[place] == b[place] for a, b in pairs) or 2 * len(pairs) < min(map(len, sides)):
            _require_alike([pair for pair in by_place if taken.isdisjoint(map(id, pair))], place, content)
    if not pairs:
        raise DataError(f"The two have no row in common. {_REMEDY}")
    if not any("clip" in row for row in pairs[0]):
        notes.append("The rows' clips are unknown, so the intervals are too narrow if several rows share one.")
    return [(_fill_from(a, b), _fill_from(b, a)) for a, b in pairs], notes


def _is_unique(rows: Sequence[Record], name: str) -> bool:
    return len({str(row[name]) for row in rows if row.get(name) is not None}) == len(rows)


def _match(sides: Sequence[list[Record]], key: Callable[[Record], str]) -> list[Pair]:
    """Pair rows with equal keys, and those that share a key in their order."""
    waiting = defaultdict(list)
    for row in reversed(sides[1]):
        waiting[key(row)].append(row)
    return [(row, waiting[key(row)].pop()) for row in sides[0] if waiting[key(row)]]


def _require_alike(pairs: Sequence[Pair], place: str, content: Sequence[str]) -> None:
    for a, b in pairs:
        if odd := next((name for name in content if a[name] != b[name]), None):
            how = f"the solution {a[odd]!r:.60} in one and {b[odd]!r:.60} in the other"
            how = {"solution": how, "media": "other media in each"}.get(odd, "another prompt in each")
            raise DataError(f"The two are of different rows: the {place} {a[place]} has {how}. {_REMEDY}")


def _require_same_source(first: Record, second: Record) -> None:
    """Judge by the whole source's checksum where the rows have none, and by its name where that is missing too."""
    both = (first, second)
    # Two releases may convert one source into differently worded rows.
    reworded = ("scoring" in first) != ("scoring" in second) and any(
        note.startswith(CONVERTED) for note in first.get("notes", ())
    )
    if all("digest" in one for one in both) and not reworded:
        sources = [one["digest"] for one in both]
    else:
        parts = [(one.get("importer", {}).get("split"), one.get("importer", {}).get("subset")) for one in both]
        sources = [(Path(one["dataset"]).name, part) for one, part in zip(both, parts, strict=True)]
    if sources[0] != sources[1]:
        raise DataError(
            f"The two seem to be of different data, {first['dataset']} and {second['dataset']}, and the rows of an "
            f"earlier release's result cannot be checked without its unchanged source. {_REMEDY}"
        )


def _with_checksums(record: Record) -> list[Record]:
    """Return the rows of an earlier release's result with their checksums and text, by reading its source again."""
    source = record["dataset"]
    if not (os.path.isabs(source) and os.path.exists(source)):
        raise DataError(f"{source} is not on this machine.")
    place, renamed = "index" if "digest" in record else "line", record.get("importer", {}).get("columns", {})
    with tempfile.TemporaryDirectory() as folder:
        given, rows = {getattr(row, place): row.values for row in source_rows(record, Path(folder))}, []
        for row in record["rows"]:
            values = {renamed.get(name, name): value for name, value in given.get(row[place], {}).items()}
            if "messages" not in values or values.get("solution") != row["solution"]:
                raise DataError(f"{source} no longer reads as it did.")
            for item in media_items(values):
                if isinstance(item, str) and not (item.startswith(URL) or os.path.exists(item)):
                    raise DataError(f"{item:.200} is not on this machine.")
            rows.append(row_record(Row(row["line"], values)) | {"index": None} | row)
    return rows


def _fill_from(row: Record, other: Record) -> Record:
    """Return the row with what only its partner knows, as where one is of an earlier release."""
    known = {name: other[name] for name in ("id", "clip", "user_text") if name in other and row.get(name) is None}
    return row | known | {"columns": other.get("columns", {}) | row.get("columns", {})}
