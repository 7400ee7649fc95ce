"""Writes a file whole or not at all, never over an input, and over an earlier result only when told to."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from swift_omni_grpo.errors import ConfigError


def require_free(output: Path, inputs: Iterable[Path | str], *, overwrite: bool, remedy: str = "") -> None:
    """Raise ConfigError if `output` is no file, is one of `inputs`, or holds a result and `overwrite` is off.

    `inputs` are looked at only if `output` exists.
    """
    if not os.path.exists(output):
        return
    if not output.is_file():
        raise ConfigError(f"{output} is a folder or a device. Name a file with --output.")
    if any(os.path.exists(one) and output.samefile(one) for one in inputs):
        raise ConfigError(f"{output} is the input, or a part of it. Choose another file with --output.")
    if output.stat().st_size and not overwrite:
        raise ConfigError(f"{output} exists. {remedy}Replace it with --overwrite, or choose another --output.")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` atomically when the context ends without an error."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        if os.path.exists(draft):
            draft.unlink()


def write_whole(path: Path, pieces: Iterable[str], errors: str = "replace") -> None:
    """Write text to `path` atomically, or raise ConfigError.

    By default a lone surrogate, such as half of an emoji, is replaced: it is valid in JSON but not in UTF-8, and Arrow
    refuses its escape too.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, draft.open("w", encoding="utf-8", errors=errors) as file:
            file.writelines(pieces)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another file with --output.") from error
