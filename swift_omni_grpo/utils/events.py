"""Writes `events.jsonl`, the log of what a run recovered from, replaced or was stopped by."""

import json
import math
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

FORMAT = 1
OPTIMIZATIONS = "optimizations"  # the one kind of event that is no incident
SIGTERM_FILE = "sigterm.txt"  # beside it; empty unless that signal ended the run without a checkpoint


class EventLog:
    """Appends events to `events.jsonl` in `folder`, if this process is the one that `writes`."""

    def __init__(self, folder: Path, *, writes: bool = True) -> None:
        self.folder, self._writes = folder, writes
        self.last = ""

    def record(self, event: str, **details: object) -> None:
        self.last = event
        if self._writes:
            append_record(self.folder / "events.jsonl", {"format": FORMAT, "event": event, **details})


def finite(value: float) -> float | None:
    """Return `value`, or None if it is NaN or infinite, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def append_record(path: Path, record: dict[str, Any]) -> None:
    """Append `record` to `path` as one JSON line, adding the current time unless it has one."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json.dumps({"time": now, **record}, ensure_ascii=False) + "\n")
