"""Defines a decode job (`Source`, `Job`), its result (`Clip`), and how a result is serialised."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import safetensors.numpy

from swift_omni_grpo.errors import MediaError

VERSION = 5  # of the decoder's output; raising it retires every cached result


@dataclass(frozen=True)
class Source:
    """The origin of one piece of media: a path, a URL, or the content itself."""

    location: str | None = None
    content: bytes | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.location or f"<inline data {self.identity()[:12]}>"

    @property
    def is_url(self) -> bool:
        return self.location is not None and self.location.startswith(("http://", "https://"))

    def identity(self) -> str:
        """Return a string that identifies the content, or the URL itself for a URL.

        It changes whenever a file does, even if the file's size and modification time are put back.
        """
        if self.location is None:
            return hashlib.sha256(self.content or b"").hexdigest()
        if self.is_url:
            return self.location
        try:
            info = os.stat(self.location)
        except (OSError, ValueError):  # the worker reports why
            return f"unreadable {self.location}"
        return f"{os.path.realpath(self.location)} {info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"


@dataclass(frozen=True)
class Job:
    """One piece of media to decode, with every option that affects the result."""

    kind: Literal["video", "audio", "image", "frames"]
    sources: tuple[Source, ...]  # several for "frames" only
    options: dict[str, Any]

    @property
    def name(self) -> str:
        return self.sources[0].name if self.sources else "an empty list of frames"

    @property
    def use(self) -> str:
        """Return how the row uses the file: its kind and frame request. A file may fail one use and suit another."""
        request = self.options.get("request")
        return f"{self.kind} {json.dumps(request, sort_keys=True)}" if request else self.kind

    def key(self) -> str:
        """Return the cache key, a hash of everything that affects the result."""
        parts = [VERSION, self.kind, [source.identity() for source in self.sources], self.options]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Clip:
    """A decoded image, video or audio clip."""

    frames: np.ndarray | None = None  # uint8: (time, RGB, height, width), or (height, width, RGB) for an image
    fps: float = 0.0  # of the sampled frames
    audio: np.ndarray | None = None  # float32, mono
    made_up_audio: bool = False  # silence, because the file has none
    damaged: bool = False  # in a way that a player plays through
    times: np.ndarray | None = None  # of the frames, in seconds
    window: np.ndarray | None = None  # where a video or an audio clip starts and ends, in the file's time

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.frames, self.audio) if array is not None)


def to_bytes(result: Clip | MediaError) -> bytes:
    """Serialise a result as safetensors, so that reading it back never runs code."""
    if isinstance(result, MediaError):
        text = json.dumps([result.file, result.reason]).encode()
        return safetensors.numpy.save({"error": np.frombuffer(text, np.uint8)})
    fields = {name: np.ascontiguousarray(value) for name, value in vars(result).items() if value is not None}
    return safetensors.numpy.save(fields)


def from_bytes(data: bytes) -> Clip | MediaError:
    """Return the result that `to_bytes` serialised."""
    fields: dict[str, Any] = safetensors.numpy.load(data)
    if "error" in fields:
        return MediaError(*json.loads(fields["error"].tobytes()))
    scalars = {name: fields[name].item() for name in ("fps", "made_up_audio", "damaged")}
    return Clip(**(fields | scalars))
