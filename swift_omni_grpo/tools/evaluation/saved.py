"""Reads a result file, and the answers in its rows."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.evaluation.results import FORMAT, WHOLE

Record = dict[str, Any]  # a result, or one of its rows
NO_VALUE = "(none)"


def read_result(path: Path) -> Record:
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise DataError(f"{path} is not JSON ({error}). Give the result file that `omni-grpo eval` wrote.") from error
    if not (isinstance(record, dict) and {"format", "scores", "rows"} <= record.keys()):
        raise DataError(f"{path} is no result with rows. Give the file that `omni-grpo eval` wrote to --output.")
    if record["format"] != FORMAT:
        raise DataError(f"{path} has format {record['format']}, and this release reads {FORMAT}. Upgrade it.")
    return record


def under(row: Record, condition: str) -> Record:
    return row[condition if condition in row else WHOLE]


def samples(row: Record, condition: str = WHOLE) -> list[Record]:
    return under(row, condition).get("samples") or [under(row, condition)]


def columns_of(row: Record) -> Record:
    return {"id": row.get("id"), "solution": row["solution"]} | row.get("columns", {})


def clips_of(rows: Sequence[Record]) -> list[str | int]:
    """Return each row's clip. A row without media stands alone."""
    return [row.get("clip") or place for place, row in enumerate(rows)]


def grouped(rows: Sequence[Record], column: str) -> dict[str, list[int]]:
    """Return the places of the rows that have each of a column's values."""
    groups = defaultdict(list)
    for place, row in enumerate(rows):
        value = columns_of(row).get(column)
        groups[NO_VALUE if value is None else str(value)].append(place)
    return dict(sorted(groups.items()))
