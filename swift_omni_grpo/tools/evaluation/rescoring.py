"""Scores saved answers again with the built-in rewards, which need no model and no server."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path

from swift_omni_grpo import rewards
from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.tools.evaluation.results import CONDITIONS, Record, columns_of, merge_samples, samples


@functools.cache
def scoring_version() -> str:
    """Return a checksum of the rewards' source, which changes whenever their scoring may have."""
    files = sorted(Path(rewards.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def can_rescore(name: str, rows: Sequence[Record]) -> bool:
    """Tell whether `name` is a built-in reward that needs no server, and the rows hold what it reads."""
    if name not in rewards.__all__ or name not in rewards.names() or (reward := rewards.lookup(name)).is_async:
        return False
    # Without the prompt and the columns, a reward would silently lack the options.
    present = {column for row in rows for column in columns_of(row)}
    return all("user_text" in row for row in rows) and present.issuperset(reward.required_columns)


def rescore(rows: Sequence[Record], name: str) -> list[str]:
    """Give the rows new scores, and return notes. A row that the reward cannot score keeps what it had."""
    reward, failures = rewards.lookup(name), {}
    for index, row in enumerate(rows):
        columns = dict.fromkeys(reward.required_columns) | columns_of(row)
        columns["messages"] = [{"role": "user", "content": row["user_text"]}]
        for condition in filter(row.__contains__, CONDITIONS):
            answers = []
            for one in samples(row, condition):
                try:
                    (score,) = reward.score([one["completion"]], {column: [value] for column, value in columns.items()})
                except (DataError, ConfigError) as error:
                    score, failures[index] = one["scores"].get(name), f"line {row['line']}: {error}"
                answers.append(one | {"scores": one["scores"] | {name: score}})
            row[condition] = merge_samples(answers)
    return [f"{name} could not score {len(failures)} rows again, such as {failures[min(failures)]}"] if failures else []
