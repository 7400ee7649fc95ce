"""`events.jsonl`: what a run recovered from, replaced or was stopped by."""

import json
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

FORMAT = 1


class EventLog:
    def __init__(self, folder: Path, *, writes: bool = True) -> None:
        self.folder, self._writes = folder, writes

    def record(self, event: str, **details: Any) -> None:
        if self._writes:
            append_record(self.folder / "events.jsonl", {"format": FORMAT, "event": event, **details})


def append_record(path: Path, record: dict[str, Any]) -> None:
    """One JSON line, with the time unless it has one."""
    now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(json.dumps({"time": now, **record}, ensure_ascii=False) + "\n")
