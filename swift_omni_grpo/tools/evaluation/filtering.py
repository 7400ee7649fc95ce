"""Chooses the rows that can teach: GRPO learns nothing from a group whose answers all score alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.convert import Conversion, Request
from swift_omni_grpo.tools.data.reader import Row
from swift_omni_grpo.tools.evaluation.identity import have_digest
from swift_omni_grpo.tools.evaluation.results import WHOLE
from swift_omni_grpo.tools.evaluation.saved import Record, samples
from swift_omni_grpo.utils.wording import suggestion

KEPT = "kept"


def verdicts(record: Record, reward: str | None, without: Sequence[str]) -> dict[int, str]:
    """Return, for each answered row by its index, KEPT or the reason to drop it.

    `without` are the conditions under which a row must score worse to be kept.
    """
    reward = reward or next(iter(record["scores"]))
    if reward not in record["scores"]:
        raise DataError(f"The result has no reward {reward}. {suggestion(reward, record['scores'], '')}".strip())
    if record.get("num_samples", 1) < 2:
        raise DataError("One answer a row cannot tell which rows teach. Run `omni-grpo eval` with --num_samples 8.")
    if absent := next((name for name in without if name in record["left_out"]), None):
        raise DataError(f"The result has no {absent} answers: {record['left_out'][absent]}. Leave out --drop-{absent}.")
    return {row["index"]: _verdict(row, reward, without) for row in record["rows"]}


def _verdict(row: Record, reward: str, without: Sequence[str]) -> str:
    scores = {one["scores"][reward] for one in samples(row)} - {None}
    if len(scores) < 2:
        score = scores.pop() if scores else None
        return {None: "not scored", 0: "never right", 1: "always right"}.get(score, "always scored alike")
    for name in (name for name in without if name in row):  # a row without that modality has nothing to lose
        if (hidden := row[name]["scores"][reward]) is not None and hidden >= row[WHOLE]["scores"][reward]:
            return f"as good when {name}"
    return KEPT


def kept_rows(record: Record, found: dict[int, str], media_folder: Path) -> Iterator[dict[str, Any]]:
    """Return the rows to keep, by reading the source again as the evaluation read it."""
    if KEPT not in found.values():
        raise DataError(f"No row is left: {summary(record, found)}. Nothing was written.")
    rows = [
        row for row in Conversion(Request(**record["importer"]), media_folder).as_swift_reads() if isinstance(row, Row)
    ]
    if not have_digest(rows, record["digest"]):
        raise DataError(f"{record['dataset']} has changed since it was evaluated. Run `omni-grpo eval` on it again.")
    return (row.values for row in rows if found.get(row.index) == KEPT)


def summary(record: Record, found: dict[int, str]) -> str:
    counts = Counter(found.values()) + Counter({"not answered": record["rows_in_file"] - len(found)})
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
