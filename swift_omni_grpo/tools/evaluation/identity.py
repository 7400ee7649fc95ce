"""Identifies a row and its clip by their content, so that neither a path nor a file's name matters."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.convert import MEDIA_COLUMNS, Conversion, Request, digest
from swift_omni_grpo.tools.data.reader import Row

_BLOCK, _BLOCKS = 1 << 16, 16  # of a long file, only this many evenly spaced blocks are read


def identify(values: Mapping[str, Any]) -> dict[str, str | None]:
    """Return checksums of the row's questions, of its media and of its clip."""
    media = {column: [_checksum(item) for item in media_items(values, [column])] for column in MEDIA_COLUMNS}
    window = [(values.get("chat_template_kwargs") or {}).get(name) for name in ("video_start", "video_end")]
    asked = [message["content"] for message in values.get("messages", ()) if message["role"] == "user"]
    prompt = "\n".join(text if isinstance(text, str) else json.dumps(text, default=str) for text in asked)
    # The image or audio that comes with a video belongs to one question about it.
    clip = values.get("recording") or media["videos"] or media["audios"] + media["images"]
    return {
        "prompt": _hash(prompt),
        "question": _hash(prompt.rpartition("\n")[0]),  # without the last line, which --instruction sets
        "media": _hash([media, window]),
        "clip": _hash(clip) if clip else None,
    }


def source_rows(result: Mapping[str, Any], media_folder: Path) -> list[Row]:
    """Read a result's source again as its evaluation read it, or raise DataError if it has changed since."""
    request = Request(**result.get("importer", {"source": result["dataset"]}))
    rows = [row for row in Conversion(request, media_folder).as_swift_reads() if isinstance(row, Row)]
    if "digest" in result and not have_digest(rows, result["digest"]):
        raise DataError(f"{result['dataset']} has changed since it was evaluated. Run `omni-grpo eval` on it again.")
    return rows


def have_digest(rows: Sequence[Row], stored: str | None) -> bool:
    """Tell whether these are the rows of a result, which may have been stored before cut spans had a `recording`."""
    bare = (replace(row, values={k: v for k, v in row.values.items() if k != "recording"}) for row in rows)
    return stored == digest(rows) or stored == digest(bare)


def media_items(values: Mapping[str, Any], columns: Sequence[str] = MEDIA_COLUMNS) -> Iterator[str | bytes]:
    """Yield the path, URL or content of each of a row's media, and of each frame where a video is a list of them."""
    return _leaves([values.get(name) for column in columns for name in (column, column.removesuffix("s"))])


def _leaves(item: object) -> Iterator[str | bytes]:
    if isinstance(item, list):
        yield from (leaf for inner in item for leaf in _leaves(inner))
    elif isinstance(item, dict):
        yield from _leaves(item.get("bytes") or item.get("path"))
    elif isinstance(item, str | bytes):
        rooted = os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), item) if isinstance(item, str) else ""
        yield rooted if os.path.exists(rooted) else item


def _checksum(item: str | bytes) -> str:
    if isinstance(item, str) and os.path.isdir(item):
        return _hash([_checksum(os.path.join(item, name)) for name in sorted(os.listdir(item))])
    if isinstance(item, bytes) or not os.path.isfile(item):
        return _hash(item)
    size = os.path.getsize(item)
    found = hashlib.sha256(str(size).encode())
    with open(item, "rb") as file:
        for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
            file.seek(start)
            found.update(file.read(_BLOCK))
    return found.hexdigest()


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
