"""Records unreadable media files in `quarantine.jsonl`, and stops a run that meets too many."""

import json
from collections import deque
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError, DataError, MediaError
from swift_omni_grpo.media.job import Source
from swift_omni_grpo.utils.events import append_record
from swift_omni_grpo.utils.files import replacing

FILE = "quarantine.jsonl"
FORMAT = 1
WINDOW = 100
_WRONG_ROOT = 8  # this many bad files and not one good: it is not the files


class Quarantine:
    """Tracks a run's unreadable files. At most `budget` of the last `WINDOW` rows with media may have a new one."""

    def __init__(self, folder: Path, budget: int, *, writes: bool = True) -> None:
        self._path, self._budget, self._writes = folder / FILE, budget, writes
        self._records: dict[tuple[str, str | None], dict[str, Any]] = {}
        self._recent: deque[bool] = deque(maxlen=WINDOW)
        self._any_good = False

    def resume(self, folder: Path) -> None:
        """Take over an earlier run's records. A URL gets another try: nothing can tell whether it has changed."""
        path = folder / FILE
        if not path.exists():
            return
        self._any_good = True  # it trained as far as a checkpoint
        *lines, last = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        if last.rstrip().endswith("}"):  # else a crash cut it off, and its file is just tried again
            lines.append(last)
        records = [_parse(line, f"{path}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
        self._records = {(r["file"], r.get("use")): r for r in records if not Source(r["file"]).is_url}
        if self._writes:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as draft:  # the other ranks may be reading this very file
                draft.write_text("")
                for record in self._records.values():
                    append_record(draft, record)

    def error_of(self, source: Source, use: str | None = None) -> MediaError | None:
        """Return the recorded error for a file, or None if there is none or the file has changed since."""
        record = self._record_of(source.name, use)
        return MediaError(source.name, record["reason"]) if record and record["identity"] == source.identity() else None

    def _record_of(self, file: str, use: str | None) -> dict[str, Any] | None:
        return self._records.get((file, use)) or self._records.get((file, None))  # one without a use holds for all

    def passed(self) -> None:
        """Count a row whose media were read successfully."""
        self._any_good = True
        self._recent.append(False)

    def add(
        self, error: MediaError, identity: str, row: str, step: int, use: str | None = None, *, counts: bool = True
    ) -> bool:
        """Record a file once, and return whether it is new."""
        known = self._record_of(error.file, use)
        if known and known["identity"] == identity:
            return False
        record = {"format": FORMAT, "step": step, "file": error.file, "identity": identity, "row": row}
        self._records[error.file, use] = record = record | {"use": use, "reason": error.reason}
        if self._writes:
            append_record(self._path, record)
        if counts:
            self._recent.append(True)
        return True

    def enforce_budget(self) -> None:
        """Raise DataError if too many recent rows were unreadable, or if the first several all were."""
        bad = sum(self._recent)
        if bad <= self._budget and (self._any_good or bad < _WRONG_ROOT):
            return
        last = next(reversed(self._records.values()))
        problem = (
            f"{bad} of the last {len(self._recent)} rows with media could not be read, more than "
            f"OMNI_GRPO_MAX_QUARANTINED={self._budget} allows"
            if bad > self._budget
            else f"None of the first {bad} rows with media could be read"
        )
        raise DataError(
            f"{problem}. The last was {last['file']}: {last['reason']}. "
            f"Check the media root (the working folder, or ROOT_IMAGE_DIR). All are listed in {self._path}."
        )


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
        version, *_ = (record[name] for name in ("format", "file", "identity", "reason"))
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{place} is not a quarantine record ({error!r}). Fix the line, or delete it.") from error
    if version != FORMAT:
        raise ConfigError(f"{place} has format {version!r}, and this release reads {FORMAT}. Upgrade swift-omni-grpo.")
    return record
