"""Writes rows so that ms-swift can load them, whole or not at all."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.files import write_whole

_TYPED_FROM = 1000  # rows from which ms-swift's loader learns the columns and their types


def require_loadable(output: Path) -> None:
    """Raise ConfigError unless ms-swift would read a file of this name as JSON Lines."""
    if output.suffix not in (".jsonl", ".json"):
        raise ConfigError(f"ms-swift would not read {output} as JSON Lines. Give --output a name ending in .jsonl.")


def media_folder(output: Path) -> Path:
    """Return the folder for the embedded media and cut audio of the rows in `output`."""
    return output.with_suffix(".media")


def write_rows(output: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write the rows as JSON Lines, atomically."""
    write_whole(output, _lines(rows, output.parent))


def _lines(rows: Iterable[dict[str, Any]], folder: Path) -> Iterator[str]:
    """Yield the rows as JSON lines.

    ms-swift cannot load a file in which a column first appears late, so such a row moves to the top.
    """
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="\n", dir=folder) as spool:
        encode = json.JSONEncoder(ensure_ascii=False, default=str, check_circular=False).encode
        seen: set[str] = set()
        firsts: dict[int, str] = {}
        for index, row in enumerate(rows):
            spool.write(line := encode(row) + "\n")
            if not row.keys() <= seen:
                seen, firsts[index] = seen | row.keys(), line
        moved = firsts if max(firsts, default=0) >= _TYPED_FROM else {}
        spool.seek(0)
        yield from moved.values()
        yield from (line for index, line in enumerate(spool) if index not in moved) if moved else spool
