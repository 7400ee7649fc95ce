"""Writes a file whole or not at all, and never over the input."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from swift_omni_grpo.errors import ConfigError


def require_apart(output: Path, source: Path) -> None:
    if os.path.exists(output) and os.path.exists(source) and output.samefile(source):
        raise ConfigError(f"{output} is the input. Choose another file with --output.")
    if os.path.exists(output) and not output.is_file():
        raise ConfigError(f"{output} is a folder or a device. Name a file with --output.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write. It takes the place of `path` at the end, so a reader sees all of it or none."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        if os.path.exists(draft):
            draft.unlink()


def write_whole(path: Path, pieces: Iterable[str], errors: str = "replace") -> None:
    """A command's output. Half of an emoji is valid in JSON but not in UTF-8, and Arrow refuses its escape too."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("w", encoding="utf-8", errors=errors) as file:
            file.writelines(pieces)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from error
