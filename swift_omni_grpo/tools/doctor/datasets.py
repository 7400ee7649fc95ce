"""Loads the data as ms-swift does, keeping each row's place, and says what its loader refuses, drops or alters."""

import json
import os
import shlex
from collections.abc import Generator, Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift.dataset import DATASET_MAPPING
from swift.dataset.dataset_syntax import DatasetSyntax

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.patches.dry_run import ROW_INDEX
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.reader import Row, read_rows
from swift_omni_grpo.tools.doctor.batch import Batch, check_rows
from swift_omni_grpo.tools.doctor.findings import Fault, Finding, Tally, cause, error, note
from swift_omni_grpo.tools.doctor.run_config import TrainerArguments

_JSON = (".json", ".jsonl")
_SUFFIXES = (*_JSON, ".csv", ".txt", ".parquet", ".arrow")
_SHAPE = 'Each row needs "messages": [{"role": "user", "content": "..."}].'
_ALTERED = Fault(
    "misread",
    "ms-swift's loader alters a value",
    "It gives each column one type, and takes text such as 2024-01-31 for a time. Write the column alike in every row.",
    "warning",
)


@dataclass(frozen=True)
class LoadedRow:
    """A loaded row, with the place that a finding names for it, such as its file and line."""

    place: str
    values: dict[str, Any]


def load(args: TrainerArguments, recipe: Path, batch: Batch | None) -> Generator[Finding, None, list[LoadedRow]]:
    """Yield the data sets' faults, and return the training and validation rows that are on this machine."""
    if not args.dataset and not args.cached_dataset:
        yield error("dataset", "The recipe names no data set.", "Add `dataset: [FILE]`, or pass --dataset FILE.")
    if args.streaming or args.cached_dataset:
        yield note("skipped", "The rows of a streamed or cached data set were not checked.")
        return []
    if args.dataset_num_proc == 1:
        args.dataset_num_proc = None  # the same work, without a process for each pass
    lines: dict[str, list[int]] = {}
    usable = []
    for entry in dict.fromkeys([*args.dataset, *args.val_dataset]):
        if (yield from _check_entry(args, entry, recipe, lines)):
            usable.append(entry)
    whole = set(args.dataset) <= set(usable)
    training = [name for name in args.dataset if name in usable]
    validation = sorted(set(args.val_dataset) & set(usable))
    shares = args.interleave_prob if whole else None
    train, val = _load(args, dataset=training, val_dataset=validation, interleave_prob=shares)
    if batch and whole and args.dataset:
        yield from check_rows(len(train or ()), batch)
    placed = {}  # sampling repeats rows
    for position, row in enumerate(row for part in (train, val) for row in part or ()):
        file = row["dataset"]
        index = row.pop(ROW_INDEX, None)  # None from a folder, or a preprocessor that builds new rows
        place = f"{file}, loaded row {position + 1}" if index is None else _place(file, index, lines)
        placed[file, position if index is None else index] = LoadedRow(place, row)
    return [placed[key] for key in sorted(placed)]


def _check_entry(
    args: TrainerArguments, entry: str, recipe: Path, lines: dict[str, list[int]]
) -> Generator[Finding, None, bool]:
    """Yield the faults of one data set, note its rows' line numbers in `lines`, and return whether it is usable."""
    try:
        name = DatasetSyntax.parse(entry).dataset
    except (ValueError, AttributeError):
        yield error("dataset", f"The data set {entry!r} cannot be understood.", "Write FILE, or FILE#ROWS to sample.")
        return False
    registered = DATASET_MAPPING.get(name)
    file = getattr(registered, "dataset_path", None) or name
    if not os.path.exists(file):
        yield _absent(name, recipe, known=registered is not None)
        return False
    if registered is None and (finding := _to_convert(args, file)):
        yield finding
        return False
    written: list[Row] = []
    try:
        if os.path.isfile(file) and Path(file).suffix not in _SUFFIXES:
            raise DataError(f"ms-swift picks a reader by the ending, and {file} has none of {', '.join(_SUFFIXES)}.")
        written = read_rows(Path(file)) if Path(file).suffix in _JSON else []
        loaded = _load_whole(args, name, strict=False)
    except DataError as problem:
        yield error("dataset", str(problem), "Fix the file.")
        return False
    except ZeroDivisionError:  # how ms-swift 4.6 ends once it has dropped every row
        remedy = f"{_SHAPE} A CSV file needs commas and a `query` column. `omni-grpo convert` reads other layouts."
        yield error("dataset", f"ms-swift finds no usable row in {file}.", remedy)
        return False
    except Exception as problem:
        yield error(
            "dataset",
            f"ms-swift cannot load {file}: {cause(problem.__cause__ or problem)}{_not_json(written)}",
            "Write one JSON row a line, in UTF-8, each column with one type. `omni-grpo convert` writes such files.",
        )
        return False
    lines[file] = [row.line for row in written]
    if written and (not len(loaded) or ROW_INDEX in loaded.column_names):
        yield from _compare(args, name, file, written, {row[ROW_INDEX]: row for row in loaded})
    return bool(len(loaded))


def _to_convert(args: TrainerArguments, file: str) -> Finding | None:
    """Return an error if `file` poses a task, but ms-swift would not read its prompts with media and solutions."""
    if getattr(args, "rlhf_type", None) != "grpo":
        return None
    try:
        layout = Conversion(Request(file, columns=dict(args.columns or {})), Path()).layout
    except DataError:  # ms-swift's own loader has the last word on such a file
        return None
    if layout.is_for_swift or not layout.loses_parts:
        return None
    remedy = f"Run `omni-grpo convert {shlex.quote(file)} -o rows.jsonl`, and train on that."
    return error("dataset", f"ms-swift would not read all of {layout.title}.", remedy)


def _not_json(rows: list[Row]) -> str:
    """Return a sentence that names the first line with NaN or Infinity, or "".

    Python writes and reads those, and the loader's error does not say where it met one.
    """
    for row in rows:
        try:
            json.dumps(row.values, allow_nan=False)
        except ValueError:
            return f" Line {row.line} holds NaN or Infinity, which JSON lacks: write null."
    return ""


def _absent(name: str, recipe: Path, *, known: bool) -> Finding:
    is_path = Path(name).suffix in _SUFFIXES or name.startswith((".", "/", "~")) or name.count("/") != 1
    if known or not (is_path or Path(name).parent.is_dir()):
        return note("skipped", f"The rows of {name} were not checked: the doctor downloads no data set.")
    remedy = f"Relative paths start at {Path.cwd()}."
    if name.startswith("~"):
        remedy = "ms-swift does not expand ~ here: write the full path."
    elif (recipe.parent / name).exists():
        remedy = f"Paths start at the working folder, not at the recipe: write {recipe.parent / name}."
    elif " " in name or "," in name:
        remedy += " Write several as a list: [a.jsonl, b.jsonl]."
    return error("dataset", f"The data set {name} does not exist.", remedy)


def _load(args: TrainerArguments, **changes: object) -> tuple[Any, Any]:
    """Return the training and validation rows that `args` would load with `changes`, each with its ROW_INDEX."""
    changed = copy(args)
    vars(changed).update(changes, remove_unused_columns=False)
    return changed.load_dataset()


def _load_whole(args: TrainerArguments, name: str, *, strict: bool) -> Any:
    alone = {"dataset": [name], "val_dataset": [], "interleave_prob": None}
    return _load(args, **alone, split_dataset_ratio=0, dataset_shuffle=False, strict=strict)[0] or []


def _compare(
    args: TrainerArguments, name: str, file: str, written: list[Row], loaded: dict[int, Any]
) -> Iterator[Finding]:
    """Yield findings for the rows that ms-swift's loader drops, and for the values that it alters."""
    tally = Tally()
    if dropped := [row for index, row in enumerate(written) if index not in loaded]:
        reason = "It found no messages there."
        try:
            _load_whole(args, name, strict=True)
        except Exception as problem:
            reason = f"The first cause: {cause(problem)}"
        summary = "ms-swift's loader drops the row"
        fault = Fault("dropped-rows", summary, f"{reason} {_SHAPE}", "error" if args.strict else None)
        for row in dropped:
            tally.add(fault, f"{file}, line {row.line}")
    for index, row in enumerate(written):
        for column, value in row.values.items():
            read = loaded.get(index, {}).get(column, value)
            if _is_plain(value) and _is_plain(read) and read not in (value, [value]):
                tally.add(_ALTERED, f"{file}, line {row.line}", f"{column} {value!r:.60} becomes {read!r:.60}")
    yield from tally.findings(len(written))


def _is_plain(value: object) -> bool:
    """Return whether a value holds no dict.

    Dicts are not compared: the loader reshapes messages and images on purpose.
    """
    return all(map(_is_plain, value)) if isinstance(value, list) else not isinstance(value, dict)


def _place(file: str, index: int, lines: dict[str, list[int]]) -> str:
    known = lines.get(file) or []
    return f"{file}, line {known[index]}" if index < len(known) else f"{file}, row {index + 1}"
