"""Finds a row's media, and writes those that are no files yet: embedded ones, and spans of longer audio."""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.data.names import KINDS, kind_of, natural_key
from swift_omni_grpo.utils.files import replacing

URL = ("http://", "https://")
_CUT_NAME = re.compile(r"(_\d\d:\d\d:\d\d:\d{3}){2}\.\w+$")  # how Time-R1 names many of the clips that it has cut
_SLACK = 2.0  # seconds by which a cut may miss its marks, or a tenth of the clip if that is more
_ROUNDING = 0.05  # seconds
_ENDINGS = {"audio": "wav", "video": "mp4", "image": "jpg"}  # for a file without a name. Decoders go by the content
Warn = Callable[[str], None]


class SpanError(ValueError):
    """A span cannot be placed in its file, as when the file has been cut already."""


class MediaFiles:
    """Resolves rows' media to files, and writes those that are embedded or cut."""

    def __init__(self, root: Path, folder: Path) -> None:
        """Resolve relative paths from `root`, and write new files to `folder`, named by their content."""
        self.root, self._folder = root, folder.absolute()
        self.written = 0
        self._folder_at = functools.lru_cache(maxsize=256)(self._absolute)

    def _absolute(self, folder: str) -> str:
        return os.path.join(os.path.abspath(os.path.join(self.root, os.path.expanduser(folder))), "")

    def _path(self, name: str) -> str:
        folder, slash, base = name.replace("\\", "/").rstrip("/").rpartition("/")
        return self._folder_at(folder + slash) + base

    def find(self, kind: str, name: str) -> list[str]:
        """Return the files of a kind that a bare id names. A video may also be a folder of frames."""
        path = self._path(name)
        endings = [spelt for ending, its in KINDS.items() if its == kind for spelt in (ending.upper(), ending)]
        files = filter(os.path.isfile, (f"{path}.{ending}" for ending in endings))
        found = {os.stat(file).st_ino: file for file in files}  # where case is ignored, two names are one file
        return sorted(found.values()) or ([path] if kind == "video" and name and frames_in(path) else [])

    def locate(self, kind: str, item: object) -> str:
        """Return the path or URL of an item, which is a name, bytes, or a record as `datasets` stores one."""
        if isinstance(item, dict) and item.get("array") is not None:
            from swift_omni_grpo.tools.data.audio import encoded

            return self._store(*encoded(item["array"], item["sampling_rate"]))
        record = item if isinstance(item, dict) else {"bytes" if isinstance(item, bytes) else "path": item}
        name, content = record.get("path"), record.get("bytes")
        if not (isinstance(content, bytes) or (type(name) in (str, int) and name != "")):  # a bare id may be a number
            raise ValueError(f"its {kind} is {item!r:.60}, which is no path and no embedded file")
        name = "" if name is None else str(name).strip()
        if content is None and "hf://" in name:  # a loose file of a Hub data set
            from datasets.utils.file_utils import xopen

            with xopen(name, "rb") as file:
                content = file.read()
        ending = name.rpartition(".")[2].lower()
        if isinstance(content, bytes):
            return self._store(content, ending if ending in KINDS else _ENDINGS[kind])
        if name.startswith(URL):
            return name
        path = self._path(name)
        if ending in KINDS or os.path.isfile(path):
            return path
        if len(found := self.find(kind, name)) > 1:
            raise ValueError(f"{name} may be {' or '.join(found)}. Write its ending")
        return found[0] if found else path

    def cut(self, audio: str, start: float, end: float | None, warn: Warn) -> str:
        """Return a file that holds the span alone, so that every model and tool gets the same audio."""
        from swift_omni_grpo.tools.data.audio import encoded, span_of

        length = length_of(audio)
        start, end = within(audio, length, start, end, warn)
        if start == 0 and end >= length - _ROUNDING:
            return audio
        return self._store(*encoded(*span_of(audio, start, end)))

    def _store(self, content: bytes, ending: str) -> str:
        digest = hashlib.sha256(content).hexdigest()[:32]
        path = self._folder / digest[:2] / f"{digest}.{ending}"
        self.written += 1
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path) as draft:
                    draft.write_bytes(content)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}. Choose another place with --output.") from error
        return str(path)


def frames_in(folder: str) -> list[str]:
    """Return the images in a folder, in the order of their numbers. A file has none."""
    names = os.listdir(folder) if os.path.isdir(folder) else []
    frames = (name for name in names if kind_of(name) == "image" and not name.startswith("."))
    return [os.path.join(folder, name) for name in sorted(frames, key=natural_key)]


@functools.lru_cache(maxsize=1024)  # a recording's spans follow one another
def _length(path: str, _changed: int) -> float:
    import av  # slow to import

    try:
        with av.open(path, metadata_errors="ignore") as container:
            return (container.duration or 0) / av.time_base
    except av.FFmpegError as error:
        raise ValueError(f"{path} cannot be read ({error.strerror})") from error


def length_of(path: str, fps: float | None = None) -> float:
    """Return the length in seconds of a media file, or of a folder of frames at `fps`."""
    if os.path.isfile(path):
        return _length(path, os.stat(path).st_mtime_ns)
    if not (frames := frames_in(path)):
        raise ValueError(f"no file {path}, and a span needs it on this machine")
    if not fps:
        raise SpanError(f"{path} holds frames, so its span needs their rate in a column fps")
    return len(frames) / fps


def within(name: str, length: float, start: float, end: float | None, warn: Warn) -> tuple[float, float]:
    """Return the part of a span that lies within `length` seconds, and warn if it passes that end."""
    if start >= length:
        raise SpanError(f"its span starts at {start:g} s, and {name} lasts {length:.2f} s")
    if end is not None and end > length + _ROUNDING:
        warn(f"it ends at {end:g} s, and {name} lasts {length:.2f} s")
    return start, min(end or length, length)


def is_cut(video: str, start: float, end: float) -> bool:
    """Return whether a video has already been cut to the window from `start` to `end`, judging by its length.

    Time-R1's rows give the window whether or not the file has been cut to it.
    """
    if not os.path.isfile(video):
        return bool(_CUT_NAME.search(video))
    length, span = length_of(video), end - start
    if abs(length - span) <= min(abs(length - end), max(_SLACK, span / 10)):
        return True
    if length >= end - _SLACK:
        return False
    raise ValueError(f"{video} lasts {length:.1f} s, so it is neither the clip from {start} to {end} s nor its source")
