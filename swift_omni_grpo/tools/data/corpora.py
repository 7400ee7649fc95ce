"""Reads folders that are data sets: Kaldi's, and those with a folder for each label."""

import os
import re
import sqlite3
import weakref
from collections.abc import Iterator
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.names import kind_of
from swift_omni_grpo.tools.data.reader import Problem, Row, Source, text_lines

_TABLES = ("wav.scp", "segments", "utt2spk")
_HIDDEN = (".", "__MACOSX")
_UNPACKED = re.compile(r"flac(?: -\S+)* (\S+) ?\|")  # LibriSpeech's recipe. FFmpeg reads the file itself


def kaldi_source(folder: Path) -> Source:
    """Open a Kaldi folder, which has a row for each line of its `text`.

    The other files are joined on disk, so their size and order do not matter. Paths start where Kaldi's scripts run.
    """
    if not (folder / "text").is_file():
        raise DataError(f"{folder} has Kaldi's wav.scp, but no file named text with the transcripts.")
    index, files = sqlite3.connect("", check_same_thread=False), [name for name in _TABLES if (folder / name).is_file()]

    def rows() -> Iterator[Row | Problem]:
        for line, key, transcript in _entries(folder / "text"):
            try:
                yield Row(line, _utterance(index, files, key) | {"transcript": transcript})
            except ValueError as error:
                yield Problem(line, str(error))

    weakref.finalize(rows, index.close)
    index.execute("create table entries (file, key, rest, primary key (file, key)) without rowid")
    for name in files:
        for line, key, rest in _entries(folder / name):
            if not index.execute("insert or ignore into entries values (?, ?, ?)", (name, key, rest)).rowcount:
                raise DataError(f"{folder / name}, line {line}: {key} is listed twice. Keep one.")
    return Source(str(folder), Path.cwd(), rows, [folder / name for name in ("text", *files)])


def _entries(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yield the number, the key and the rest of each line of a Kaldi table."""
    for line, text in text_lines(path):
        if parts := text.strip().split(maxsplit=1):
            yield line, parts[0], "".join(parts[1:])


def _utterance(index: sqlite3.Connection, files: list[str], key: str) -> dict[str, str]:
    def entry(file: str, key: str) -> str:
        if found := index.execute("select rest from entries where file = ? and key = ?", (file, key)).fetchone():
            return found[0]
        raise ValueError(f"{file} has no line for {key}")

    values, recording = {"id": key}, key
    if "utt2spk" in files:
        values["speaker"] = entry("utt2spk", key)
    if "segments" in files:
        if len(parts := entry("segments", key).split()) != 3:
            raise ValueError(f"segments must give {key} a recording, a start and an end, and gives {parts}")
        recording = parts[0]
        values |= {"start": parts[1], "end": "" if re.fullmatch(r"-1(\.0*)?", parts[2]) else parts[2]}
    audio = entry("wav.scp", recording)
    if unpacked := _UNPACKED.fullmatch(audio):
        audio = unpacked[1]
    elif audio.endswith("|"):
        raise ValueError(f"wav.scp gives a command for {recording}, and none is run. Name its file: {audio[:80]}")
    return values | {"audio": audio}


def labelled_rows(folder: Path) -> Iterator[Row]:
    """Yield a row for each media file under a subfolder, whose name is its label."""
    files = (path for label in subfolders(folder) for path in media_files(label))
    for number, path in enumerate(files, 1):
        name = path.relative_to(folder)
        yield Row(number, {"id": name.as_posix(), "file": name.as_posix(), "label": name.parts[0]})


def subfolders(folder: Path) -> list[Path]:
    """Return the folders in a folder, without hidden ones."""
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not entry.name.startswith(_HIDDEN))


def media_files(folder: Path) -> Iterator[Path]:
    """Yield the media files under a folder, in a fixed order."""
    yield from (folder / name for name in sorted(os.listdir(folder)) if kind_of(name) and not name.startswith("."))
    for inner in subfolders(folder):
        yield from media_files(inner)
