"""Writes a file whole or not at all, and never over the input."""

import os
from collections.abc import Iterable
from pathlib import Path

from swift_omni_grpo.errors import ConfigError


def require_apart(output: Path, source: Path) -> None:
    if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
        raise ConfigError(f"{output} is the input. Choose another file with --output.")
    if os.path.exists(output) and not output.is_file():
        raise ConfigError(f"{output} is a folder or a device. Name a file with --output.")


def write_whole(path: Path, pieces: Iterable[str]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Half of an emoji is valid in JSON but not in UTF-8, and Arrow refuses its escape too.
        with partial.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(pieces)
        partial.replace(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from error
    finally:
        if os.path.exists(partial):
            partial.unlink()
