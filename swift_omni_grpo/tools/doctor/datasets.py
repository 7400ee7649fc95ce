"""Loads the data as ms-swift does, keeping each row's place, and says what its loader refuses, drops or alters."""

import json
import os
import shlex
from copy import copy
from pathlib import Path
from typing import Any

from swift.dataset import DATASET_MAPPING
from swift.dataset.dataset_syntax import DatasetSyntax

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.patches.dry_run import ROW_INDEX
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.reader import Row, read_rows
from swift_omni_grpo.tools.doctor.batch import Batch, check_row_count
from swift_omni_grpo.tools.doctor.findings import Check, Fatal, Fault, Finding, Findings, Tally, cause, error, note
from swift_omni_grpo.tools.doctor.run_config import TrainerArguments

Rows = dict[str, dict[str, Any]]  # by the place that a finding names, such as a file and a line

_JSON = (".json", ".jsonl")
_SUFFIXES = (*_JSON, ".csv", ".txt", ".parquet", ".arrow")
_SHAPE = 'Each row needs "messages": [{"role": "user", "content": "..."}].'
_ALTERED = Fault(
    "misread",
    "ms-swift's loader alters a value",
    "It gives each column one type, and takes text such as 2024-01-31 for a time. Write the column alike in every row.",
    "warning",
)


def load(args: TrainerArguments, recipe: Path, batch: Batch | None) -> Check[Rows]:
    """Yield the data sets' faults, and return the training and validation rows that are on this machine."""
    if not args.dataset and not args.cached_dataset:
        yield error("dataset", "The recipe names no data set.", "Add `dataset: [FILE]`, or pass --dataset FILE.")
    if args.streaming or args.cached_dataset:
        yield note("skipped", "The rows of a streamed or cached data set were not checked.")
        return {}
    if args.dataset_num_proc == 1:
        args.dataset_num_proc = None  # the same work, without a process for each pass
    lines: dict[str, list[int]] = {}
    usable = []
    for entry in dict.fromkeys([*args.dataset, *args.val_dataset]):
        try:
            if (yield from _check_entry(args, entry, recipe, lines)):
                usable.append(entry)
        except Fatal as problem:
            yield error(*problem.args)
    training, validation = ([one for one in part if one in usable] for part in (args.dataset, args.val_dataset))
    whole = training == args.dataset
    shares = args.interleave_prob if whole else None
    train, val = _load(args, dataset=training, val_dataset=validation, interleave_prob=shares)
    if batch and whole and training:
        yield from check_row_count(len(train), batch)
    placed = {}  # sampling repeats rows
    for position, row in enumerate([*train, *val]):
        file = row["dataset"]
        index = row.pop(ROW_INDEX, None)  # None from a folder, or a preprocessor that builds new rows
        place = f"{file}, loaded row {position + 1}" if index is None else _place(file, index, lines.get(file, []))
        placed[file, position if index is None else index] = place, row
    return dict(placed[key] for key in sorted(placed))


def _check_entry(args: TrainerArguments, entry: str, recipe: Path, lines: dict[str, list[int]]) -> Check[bool]:
    """Yield the faults of one data set, note its rows' line numbers in `lines`, and return whether it has rows."""
    try:
        name = DatasetSyntax.parse(entry).dataset
    except (ValueError, AttributeError):
        remedy = "Write FILE, or FILE#ROWS to sample."
        raise Fatal("dataset", f"The data set {entry!r} cannot be understood.", remedy) from None
    file = getattr(DATASET_MAPPING.get(name), "dataset_path", None) or name
    if not os.path.exists(file):
        yield _absent(name, recipe)
        return False
    if args.rlhf_type == "grpo" and name not in DATASET_MAPPING:
        _require_swift_layout(file, dict(args.columns or {}))
    written: list[Row] = []
    try:
        if os.path.isfile(file) and Path(file).suffix not in _SUFFIXES:
            raise DataError(f"ms-swift picks a reader by the ending, and {file} has none of {', '.join(_SUFFIXES)}.")
        written = read_rows(Path(file)) if Path(file).suffix in _JSON else []
        loaded = _load_alone(args, name, strict=False)
    except DataError as problem:
        raise Fatal("dataset", str(problem), "Fix the file.") from None
    except ZeroDivisionError:  # how ms-swift 4.6 ends once it has dropped every row
        remedy = f"{_SHAPE} A CSV file needs commas and a `query` column. `omni-grpo convert` reads other layouts."
        raise Fatal("dataset", f"ms-swift finds no usable row in {file}.", remedy) from None
    except Exception as problem:
        raise Fatal(
            "dataset",
            f"ms-swift cannot load {file}: {cause(problem.__cause__ or problem)}{_not_json(written)}",
            "Write one JSON row a line, in UTF-8, each column with one type. `omni-grpo convert` writes such files.",
        ) from None
    lines[file] = [row.line for row in written]
    if written and (not loaded or ROW_INDEX in loaded.column_names):
        yield from _compare(args, name, file, written, {row[ROW_INDEX]: row for row in loaded})
    return bool(loaded)


def _require_swift_layout(file: str, columns: dict[str, str]) -> None:
    """Raise Fatal if `file` poses a task, but ms-swift would not read its prompts with media and solutions."""
    try:
        layout = Conversion(Request(file, columns=columns), Path()).layout
    except DataError:  # ms-swift's own loader has the last word on such a file
        return
    if not layout.is_for_swift and layout.loses_parts:
        remedy = f"Run `omni-grpo convert {shlex.quote(file)} -o rows.jsonl`, and train on that."
        raise Fatal("dataset", f"ms-swift would not read all of {layout.title}.", remedy)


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


def _absent(name: str, recipe: Path) -> Finding:
    """Return an error for a path that does not exist, or a note for what may be a data set on a hub."""
    is_path = Path(name).suffix in _SUFFIXES or name.startswith((".", "/", "~")) or name.count("/") != 1
    if name in DATASET_MAPPING or not (is_path or Path(name).parent.is_dir()):
        return note("skipped", f"The rows of {name} were not checked: the doctor downloads no data set.")
    remedy = f"Relative paths start at {Path.cwd()}."
    if name.startswith("~"):
        remedy = "ms-swift does not expand ~ here: write the full path."
    elif (recipe.parent / name).exists():
        remedy = f"Paths start at the working folder, not at the recipe: write {recipe.parent / name}."
    elif " " in name or "," in name:
        remedy += " Write several as a list: [a.jsonl, b.jsonl]."
    return error("dataset", f"The data set {name} does not exist.", remedy)


def _load(args: TrainerArguments, **changes: object) -> list[Any]:
    """Return the training and validation rows that `args` would load with `changes`, each with its ROW_INDEX."""
    changed = copy(args)
    vars(changed).update(changes, remove_unused_columns=False)
    return [part or [] for part in changed.load_dataset()]


def _load_alone(args: TrainerArguments, name: str, *, strict: bool) -> Any:
    """Return all the rows of one data set, in their order."""
    alone = {"dataset": [name], "val_dataset": [], "interleave_prob": None}
    return _load(args, **alone, split_dataset_ratio=0, dataset_shuffle=False, strict=strict)[0]


def _compare(args: TrainerArguments, name: str, file: str, written: list[Row], loaded: dict[int, Any]) -> Findings:
    """Yield findings for the rows that ms-swift's loader drops, and for the values that it alters."""
    tally, lines, reason = Tally(), [row.line for row in written], "It found no messages there."
    if len(loaded) < len(written):
        try:
            _load_alone(args, name, strict=True)
        except Exception as problem:
            reason = f"The first cause: {cause(problem)}"
    summary = "ms-swift's loader drops the row"
    dropped = Fault("dropped-rows", summary, f"{reason} {_SHAPE}", "error" if args.strict else None)
    for index, row in enumerate(written):
        if index not in loaded:
            tally.add(dropped, _place(file, index, lines))
        for column, value in row.values.items():
            read = loaded.get(index, {}).get(column, value)
            if _is_plain(value) and _is_plain(read) and read not in (value, [value]):
                tally.add(_ALTERED, _place(file, index, lines), f"{column} {value!r:.60} becomes {read!r:.60}")
    yield from tally.findings(len(written))


def _is_plain(value: object) -> bool:
    """Return whether a value holds no dict.

    Dicts are not compared: the loader reshapes messages and images on purpose.
    """
    return all(map(_is_plain, value)) if isinstance(value, list) else not isinstance(value, dict)


def _place(file: str, index: int, lines: list[int]) -> str:
    """Name a row by its line if it has one to itself, and otherwise by its number."""
    has_own_line = index < len(lines) and lines[max(index - 1, 0) : index + 2].count(lines[index]) == 1
    return f"{file}, line {lines[index]}" if has_own_line else f"{file}, row {index + 1}"
