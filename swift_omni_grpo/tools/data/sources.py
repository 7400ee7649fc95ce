"""Tells what a source is, and which reader streams its rows."""

import functools
import glob
import json
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data import corpora
from swift_omni_grpo.tools.data.huggingface import streamed
from swift_omni_grpo.tools.data.names import kind_of
from swift_omni_grpo.tools.data.reader import Source, json_rows, opened
from swift_omni_grpo.tools.data.request import Request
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


def open_source(request: Request) -> Source:
    """Open a file, a folder, a pattern of shards or a Hub data set."""
    name, path = request.source, Path(request.source).expanduser()
    if path.is_dir():
        return _folder(path, request.split, request)
    if path.is_file() and _suffix(path) in (".xlsx", ".xlsm") and not request.subset:
        return Source(str(path), path.parent, functools.partial(workbook_rows, path, request.split, request.columns))
    if path.exists():
        if request.split or request.subset:
            raise DataError(f"{path} is one file, with no split or subset to choose. Leave the flag out.")
        return _file(path, request.columns)
    if shards := sorted(glob.glob(str(path))):
        return _shards(name, list(map(Path, shards)))
    is_file_name = path.suffix.lower() in (*_TABLES, *_BUILDERS, ".json", ".jsonl", ".xlsx")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not (is_file_name or path.parent.exists()):
        return streamed(name, name, Path.cwd(), request.split, name=request.subset)
    raise DataError(f"{path} cannot be read: No such file or directory.")


def source_files(request: Request) -> Iterator[Path]:
    """Yield the files of a source, with those that describe its other splits. It is opened only if need be."""
    yield (path := Path(request.source).expanduser())
    yield from open_source(request).files
    for folder in (path, *corpora.subfolders(path)) if path.is_dir() else ():
        yield from (file for file in folder.iterdir() if _DESCRIPTION.fullmatch(file.name.lower()))


def _file(path: Path, mapped: Collection[str]) -> Source:
    suffix = _suffix(path)
    with opened(path) as file:
        start = file.buffer.read(32)
    for mark, what in _UNREAD.items():
        if start.startswith(mark) and not (suffix == ".tgz" and what.startswith("compressed")):
            raise DataError(f"{path} is {what}.")
    if kind_of(path.name):
        raise DataError(f"{path} is a media file. Give the table that lists such files, or their folder.")
    if suffix in _BUILDERS or start.startswith(b"PAR1"):
        return _shards(str(path), [path])
    is_table = suffix in _TABLES and not re.match(rb"(\xef\xbb\xbf)?[\s\[]*\{", start)
    rows = functools.partial(table_rows, path, mapped) if is_table else functools.partial(json_rows, path)
    return Source(str(path), path.parent, rows, files=[path])


def _folder(folder: Path, split: str | None, request: Request) -> Source:
    names = {name.lower(): folder / name for name in sorted(os.listdir(folder))}
    inner = corpora.subfolders(folder)
    if split and folder / split in inner:
        return _folder(folder / split, None, request)
    table = next((path for name, path in names.items() if _METADATA.fullmatch(name)), None)
    if split and (table or "wav.scp" in names or "state.json" in names):
        raise DataError(f"{folder} is one data set, with no split {split}. Leave --split out.")
    if table:
        return _file(table, request.columns)
    if "wav.scp" in names:
        return corpora.kaldi_source(folder)
    if "state.json" in names:  # as `save_to_disk` writes
        saved = json.loads(names["state.json"].read_bytes())["_data_files"]
        return _shards(str(folder), [folder / one["filename"] for one in saved])
    if inner and ("dataset_dict.json" in names or all(_SPLITS.fullmatch(path.name) for path in inner)):
        if split or len(inner) > 1:
            raise DataError(f"{folder} has the splits {', '.join(one.name for one in inner)}. Choose one with --split.")
        return _folder(inner[0], None, request)
    if any(_suffix(Path(name)) in _BUILDERS for *_, files in os.walk(folder) for name in files):
        return streamed(str(folder), str(folder.absolute()), folder, split, name=request.subset)  # as on the Hub
    if len(labels := [path.name for path in inner if any(corpora.media_files(path))]) > 1 and not split:
        return Source(str(folder), folder, functools.partial(corpora.labelled_rows, folder), classes={"label": labels})
    raise DataError(
        f"{folder} is no data set{f' with a split {split}' if split else ''}. A folder needs a metadata.csv, a folder "
        "of media for each label, Kaldi's wav.scp, or Parquet, Arrow or tar shards. For a table or JSON, name the file."
    )


def _shards(name: str, paths: list[Path]) -> Source:
    if len(paths) > 1 and not {_suffix(path) for path in paths} <= _BUILDERS.keys():
        raise DataError(f"{name} names {len(paths)} files. Only Parquet, Arrow and tar shards are read as one.")
    files = [glob.escape(str(path.absolute())) for path in paths]
    return streamed(name, _BUILDERS.get(_suffix(paths[0]), "parquet"), paths[0].parent, None, data_files=files)


def _suffix(path: Path) -> str:
    return ".tgz" if path.name.lower().endswith(".tar.gz") else path.suffix.lower()
