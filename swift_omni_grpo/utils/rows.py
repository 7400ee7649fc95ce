"""Identifies and describes a data set's rows, and records why a row got no completion."""

import hashlib
import json
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from swift_omni_grpo.errors import OverlongAudio

TOOL_CALLS = "omni_tool_calls"  # in the rollout_infos that a reward gets: the fields of each `ToolCall`
_PROMPT_FIELDS = ("messages", "images", "videos", "audios", "tools", "objects", "chat_template_kwargs")
_SHOWN = 80
_LONGEST_PATH = 400


@dataclass(frozen=True)
class RowFailure:
    """The reason why a row got no completion.

    A refused prompt stops the run, and after a server fault the prompt is sent again. Rows with any other kind of
    failure are replaced.
    """

    kind: Literal["stuck", "overlong", "media", "unusable", "refused", "server", "aborted"]
    reason: str
    files: tuple[tuple[str, str, str, str], ...] = ()  # the unreadable ones: name, identity, use, reason

    @classmethod
    def unencodable(cls, error: BaseException) -> "RowFailure":
        """Return the failure for an error that the template raised while it encoded a row."""
        if isinstance(error, OverlongAudio):
            return cls("overlong", str(error))
        place = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{type(error).__name__}: {error!s:.300}, at {place.filename}:{place.lineno}"
        return cls("unusable", f"it cannot be encoded ({cause})")


def prompt_key(row: Mapping[str, Any]) -> str:
    """Return a hash of a row's prompt and media, which is equal for all requests of a group.

    ms-swift's prompt_id will not do, since it ignores the media.
    """
    text = json.dumps([row.get(name) or None for name in _PROMPT_FIELDS], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def media_of(row: Mapping[str, Any]) -> list[str]:
    """Return a printable name for each of a row's images, videos and audios."""
    return [_name(item) for kind in ("images", "videos", "audios") for item in row.get(kind) or []]


def describe(row: Mapping[str, Any]) -> str:
    """Identify a row by its content; ms-swift shuffles the data set and keeps no line numbers."""
    question = str(next((m["content"] for m in reversed(row.get("messages") or ()) if m["role"] == "user"), ""))
    shown = question if len(question) <= _SHOWN else question[:_SHOWN] + "..."
    media = media_of(row)
    return f"the row {shown!r}" + (f" with {', '.join(media)}" if media else "")


def _name(item: object) -> str:
    if isinstance(item, Mapping):
        item = item.get("path")
    if isinstance(item, list) and item:
        return f"{len(item)} frames from {_name(item[0])}"
    return item if isinstance(item, str) and len(item) <= _LONGEST_PATH else "<inline data>"
