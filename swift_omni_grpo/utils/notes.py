"""Passes messages between `omni-grpo train` and its trainer, through small files."""

import os
from pathlib import Path

from swift_omni_grpo.utils.files import replacing

FOLDER = "SWIFT_OMNI_GRPO_NOTES"
OUTPUT_DIR, ERROR, SERVER_GONE = "output-dir", "error", "server-gone"
FOLLOWED = ("logging.jsonl", "omni_grpo/events.jsonl")  # in the output_dir


class Notes:
    """A folder of named messages. Without a folder, as under a plain `swift rlhf`, it holds nothing."""

    def __init__(self, folder: str | Path | None) -> None:
        self._folder = Path(folder) if folder else None

    @classmethod
    def of_launcher(cls) -> "Notes":
        """Return the notes of the `omni-grpo train` that started this process."""
        return cls(os.environ.get(FOLDER))

    def write(self, name: str, text: str) -> None:
        """Write a note unless it exists, since the first of several ranks' errors is the cause."""
        if self._folder and not (self._folder / name).exists():
            with replacing(self._folder / name) as draft:
                draft.write_text(text, encoding="utf-8", errors="backslashreplace")

    def read(self, name: str) -> str | None:
        if self._folder and (self._folder / name).exists():
            return (self._folder / name).read_text(encoding="utf-8")
        return None
