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
        if not self._writes:
            return
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "events.jsonl").open("a", encoding="utf-8") as file:
            file.write(
                json.dumps({"format": FORMAT, "time": now, "event": event, **details}, ensure_ascii=False) + "\n"
            )
