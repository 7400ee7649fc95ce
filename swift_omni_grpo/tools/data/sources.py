"""Tells what a source is, and which reader streams its rows."""

import functools
import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data import corpora
from swift_omni_grpo.tools.data.library import streamed
from swift_omni_grpo.tools.data.names import KINDS
from swift_omni_grpo.tools.data.reader import Source, json_rows, opened
from swift_omni_grpo.tools.data.tables import table_rows, workbook_rows

_TABLES = (".csv", ".tsv", ".tab", ".txt")
_BUILDERS = {".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".tar": "webdataset", ".tgz": "webdataset"}
_SPLITS = re.compile(r"(train|training|test|testing|val|valid|validation|dev|eval)([-_.].*)?", re.I)
_METADATA = re.compile(r"metadata\.(csv|tsv|jsonl?|parquet)")
_DESCRIPTION = re.compile(rf"{_METADATA.pattern}|(state|dataset_(dict|infos?))\.json|readme\.md")
_UNREAD = {
    b"PK\x03\x04": "a zip archive or a spreadsheet's own file. Unpack it, or save the sheet as CSV UTF-8 or .xlsx",
    b"\xd0\xcf\x11\xe0": "a spreadsheet's own file. Save the sheet as CSV UTF-8 or .xlsx",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its repository",
}


def open_source(name: str, split: str | None = None, subset: str | None = None, mapped: Collection[str] = ()) -> Source:
    path = Path(name).expanduser()
    if path.is_dir():
        source = _folder(path, split, subset, mapped)
        return replace(source, files=[*source.files, *_descriptions(path)])
    if path.is_file() and _suffix(path) in (".xlsx", ".xlsm") and not subset:
        return Source(str(path), path.parent, functools.partial(workbook_rows, path, split, mapped), files=[path])
    if path.exists():
        if split or subset:
            raise DataError(f"{path} is one file, with no split or subset to choose. Leave the flag out.")
        return _file(path, mapped)
    if shards := sorted(glob.glob(str(path))):
        return _shards(name, list(map(Path, shards)))
    is_file_name = path.suffix.lower() in (*_TABLES, *_BUILDERS, ".json", ".jsonl", ".xlsx")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not (is_file_name or path.parent.exists()):
        return streamed(name, name, Path.cwd(), split, name=subset)
    raise DataError(f"{path} cannot be read: No such file or directory.")


def _file(path: Path, mapped: Collection[str]) -> Source:
    suffix = _suffix(path)
    with opened(path) as file:
        start = file.buffer.read(32)
    for mark, what in _UNREAD.items():
        if start.startswith(mark) and not (suffix == ".tgz" and what.startswith("compressed")):
            raise DataError(f"{path} is {what}.")
    if suffix[1:] in KINDS:
        raise DataError(f"{path} is a media file. Give the table that lists such files, or their folder.")
    if suffix in _BUILDERS or start.startswith(b"PAR1"):
        return _shards(str(path), [path])
    is_table = suffix in _TABLES and not re.match(rb"(\xef\xbb\xbf)?[\s\[]*\{", start)
    rows = functools.partial(table_rows, path, mapped) if is_table else functools.partial(json_rows, path)
    return Source(str(path), path.parent, rows, files=[path])


def _folder(folder: Path, split: str | None, subset: str | None, mapped: Collection[str]) -> Source:
    names = {name.lower(): folder / name for name in sorted(os.listdir(folder))}
    inner = corpora.subfolders(folder)
    if split and folder / split in inner:
        return _folder(folder / split, None, subset, mapped)
    table = next((path for name, path in names.items() if _METADATA.fullmatch(name)), None)
    if table or "wav.scp" in names or "state.json" in names:
        if split:
            raise DataError(f"{folder} is one data set, with no split {split}. Leave --split out.")
        if table:
            return _file(table, mapped)
        if "wav.scp" in names:
            return corpora.kaldi_source(folder)
        saved = json.loads(names["state.json"].read_bytes())["_data_files"]  # by `save_to_disk`
        return _shards(str(folder), [folder / one["filename"] for one in saved])
    if inner and ("dataset_dict.json" in names or all(_SPLITS.fullmatch(path.name) for path in inner)):
        if split or len(inner) > 1:
            splits = ", ".join(path.name for path in inner)
            raise DataError(f"{folder} has the splits {splits}. Choose one with --split.")
        return _folder(inner[0], None, subset, mapped)
    if any(_suffix(Path(name)) in _BUILDERS for *_, files in os.walk(folder) for name in files):
        return streamed(str(folder), str(folder.absolute()), folder, split, name=subset)  # as the Hub lays it out
    if len(labels := [path.name for path in inner if any(corpora.media_files(path))]) > 1 and not split:
        return Source(str(folder), folder, functools.partial(corpora.labelled_rows, folder), classes={"label": labels})
    raise DataError(
        f"{folder} is no data set{f' with a split {split}' if split else ''}. A folder needs a metadata.csv, a folder "
        "of media for each label, Kaldi's wav.scp, or Parquet, Arrow or tar shards. For a table or JSON, name the file."
    )


def _descriptions(folder: Path) -> Iterator[Path]:
    """Yield the files that make a folder, or one of its splits, a data set."""
    for place in (folder, *corpora.subfolders(folder)):
        yield from (place / name for name in os.listdir(place) if _DESCRIPTION.fullmatch(name.lower()))


def _shards(name: str, paths: list[Path]) -> Source:
    if len(paths) > 1 and not {_suffix(path) for path in paths} <= _BUILDERS.keys():
        raise DataError(f"{name} names {len(paths)} files. Only Parquet, Arrow and tar shards are read as one.")
    files = [glob.escape(str(path.absolute())) for path in paths]
    return streamed(name, _BUILDERS.get(_suffix(paths[0]), "parquet"), paths[0].parent, None, data_files=files)


def _suffix(path: Path) -> str:
    return ".tgz" if path.name.lower().endswith(".tar.gz") else path.suffix.lower()
