"""Chooses the rows that can teach: GRPO learns nothing from a group whose answers all score alike."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.convert import Request, source_files
from swift_omni_grpo.tools.data.writing import media_folder, require_loadable, write_rows
from swift_omni_grpo.tools.evaluation.identity import source_rows
from swift_omni_grpo.tools.evaluation.results import WHOLE, Record, read_result, samples
from swift_omni_grpo.utils.files import require_free
from swift_omni_grpo.utils.wording import suggestion

KEPT = "kept"


def write_kept(result: Path, output: Path, reward: str | None, without: Sequence[str], overwrite: bool) -> str:
    """Write the rows of a result's source that can teach, and return how many were kept and dropped, and why."""
    record = read_result(result)
    found = verdicts(record, reward, without)
    counts = Counter(found.values()) + Counter({"not answered": record["rows_in_file"] - len(found)})
    summary = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    require_free(output, itertools.chain([result], source_files(Request(**record["importer"]))), overwrite=overwrite)
    require_loadable(output)
    if KEPT not in counts:
        raise DataError(f"No row is left: {summary}. Nothing was written.")
    rows = source_rows(record, media_folder(output))
    write_rows(output, (row.values for row in rows if found.get(row.index) == KEPT))
    return f"Of {record['rows_in_file']} rows: {summary}."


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
