"""What follows from the rows of a result file: means, intervals, error rates and pass rates, overall and by column."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.evaluation import error_rates, intervals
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


def grouped(items: Sequence[Any], values: Sequence[Any]) -> dict[str, list[Any]]:
    groups = defaultdict(list)
    for item, value in zip(items, values, strict=True):
        groups[NO_VALUE if value is None else str(value)].append(item)
    return dict(sorted(groups.items()))


def is_speech(row: Record) -> bool:
    return any(error_rates.reads_speech(reward, columns_of(row)) for reward in row[WHOLE]["scores"])


def edits(row: Record, rate: str, condition: str, normalizer: str) -> tuple[float, int]:
    return error_rates.errors(rate, row["solution"], [one["completion"] for one in samples(row, condition)], normalizer)


def figures(record: Record, rows: list[Record], by: Sequence[str], normalizer: str | None) -> Record:
    """The keys that a result has beside its means."""
    speech = list(filter(is_speech, rows))
    normalizer = normalizer or error_rates.pick_normalizer(row["solution"] for row in speech)
    found = _of_rows(record, rows, normalizer)
    groups = {column: grouped(rows, [columns_of(row).get(column) for row in rows]) for column in by}
    return found | {
        "normalizer": normalizer if speech else None,
        "by": {
            column: {value: {"rows": len(own)} | _of_rows(record, own, normalizer) for value, own in values.items()}
            for column, values in groups.items()
        },
    }


def _of_rows(record: Record, rows: list[Record], normalizer: str) -> Record:
    """`figures` has an estimate and its interval for each measure, and under it each condition."""
    conditions, speech, found = record["conditions"], list(filter(is_speech, rows)), {}
    for reward in record["scores"]:
        found[reward] = {name: _mean([under(row, name)["scores"][reward] for row in rows]) for name in conditions}
        if (count := record["num_samples"]) > 1:
            passes = {name: [_passes(row, name, reward) for row in rows] for name in conditions}
            found[f"{reward} pass@{count}"] = {name: _mean(passed) for name, passed in passes.items()}
    for rate in error_rates.RATES if speech else ():
        found[rate] = {name: _rate([edits(row, rate, name, normalizer) for row in speech]) for name in conditions}
    return {"figures": found}


def _passes(row: Record, condition: str, reward: str) -> float | None:
    scores = [score for one in samples(row, condition) if (score := one["scores"][reward]) is not None]
    return float(max(scores) >= 1) if scores else None


def _mean(scores: list[float | None]) -> Record:
    known = [score for score in scores if score is not None]
    return {"value": fmean(known) if known else None, "interval": intervals.of_mean(known)}


def _rate(counts: list[tuple[float, int]]) -> Record:
    wrong, lengths = zip(*counts, strict=True)
    interval = intervals.of_ratio(wrong, lengths)
    value = sum(wrong) / sum(lengths) if sum(lengths) else None
    return {"value": value, "interval": interval and [max(interval[0], 0.0), interval[1]]}
