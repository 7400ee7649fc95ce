"""Scores saved answers again with the built-in rewards, which need no model and no server."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from swift_omni_grpo import rewards
from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.evaluation.results import HIDES, WHOLE
from swift_omni_grpo.tools.evaluation.saved import Record, columns_of, samples


@functools.cache
def scoring_version() -> str:
    """Return a checksum of the rewards' source, which changes whenever their scoring may have."""
    files = sorted(Path(rewards.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def can_rescore(name: str, rows: Sequence[Record]) -> bool:
    if name not in rewards.__all__ or name not in rewards.names() or (reward := rewards.lookup(name)).is_async:
        return False
    # Without the columns, a reward would silently lack the optional ones, such as `options`.
    present = {column for row in rows for column in columns_of(row)}
    return all("columns" in row for row in rows) and present.issuperset(reward.required_columns)


def rescored(rows: Sequence[Record], name: str) -> tuple[list[Record], list[str]]:
    """Return the rows with new scores, and notes. A row that the reward cannot score keeps what it had."""
    reward, found, failures = rewards.lookup(name), [], []
    for row in rows:
        row, columns = dict(row), dict.fromkeys(reward.required_columns) | columns_of(row)
        for condition in filter(row.__contains__, (WHOLE, *HIDES)):
            answers = samples(row, condition)
            texts = [one["completion"] for one in answers]
            try:
                scores = reward.score(texts, {column: [value] * len(texts) for column, value in columns.items()})
            except (DataError, ConfigError) as error:
                failures += [f"line {row['line']}: {error}"] * (condition == WHOLE)
                scores = [one["scores"].get(name) for one in answers]
            known = [score for score in scores if score is not None]
            row[condition] = _with_score(row[condition], name, fmean(known) if known else None)
            if len(answers) > 1:
                row[condition]["samples"] = [
                    _with_score(one, name, score) for one, score in zip(answers, scores, strict=True)
                ]
        found.append(row)
    return found, [f"{name} could not score {len(failures)} rows again, such as {first}" for first in failures[:1]]


def _with_score(answer: Record, name: str, score: float | None) -> Record:
    return answer | {"scores": answer["scores"] | {name: score}}
