"""Works out what follows from a result's rows: its figures with their intervals, overall and by column."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.answers import final_answers, statements, undecorated
from swift_omni_grpo.tools.evaluation.intervals import estimate, mean_of
from swift_omni_grpo.tools.evaluation.measures import measures
from swift_omni_grpo.tools.evaluation.results import WHOLE, Record, columns_of, is_kept, samples
from swift_omni_grpo.utils.wording import suggestion

_OPTION_LETTER = re.compile(r"\(?([A-Z])[.):](?:\s|$)")
_FEWEST_ROWS, _NEARLY_ALL, _MORE_THAN_SOLUTIONS = 8, 0.9, 0.05


def figures(record: Record, by: Sequence[str], normalizer: str) -> Record:
    """Return the keys that a result has beside its means."""
    rows, conditions = record["rows"], list(record["conditions"])
    statistics, clips = measures(rows, list(record["scores"]), conditions, normalizer), clips_of(rows)
    for reward in record["scores"] if record["num_samples"] > 1 else ():
        passes = {one: mean_of([_passes(row, one, reward) for row in rows]) for one in conditions}
        statistics[f"{reward} pass@{record['num_samples']}"] = passes

    def of_rows(indices: Sequence[int]) -> Record:
        own = [clips[index] for index in indices]
        return {name: {one: estimate(own, [of[one][indices]]) for one in conditions} for name, of in statistics.items()}

    return {
        "figures": of_rows(range(len(rows))),
        "clips": len(set(clips)),
        "one_answer": one_answer(rows),
        "normalizer": normalizer if "wer" in statistics else None,
        "by": {column: by_value(rows, column, "figures", of_rows) for column in by},
    }


def clips_of(rows: Sequence[Record]) -> list[str | int]:
    """Return each row's clip. A row without media stands alone."""
    return [row.get("clip") or index for index, row in enumerate(rows)]


def by_value(rows: Sequence[Record], column: str, key: str, of_rows: Callable[[Sequence[int]], Record]) -> Record:
    """Return, for each of a column's values, the number of its rows, and under `key` what `of_rows` makes of them."""
    groups = defaultdict(list)
    for index, row in enumerate(rows):
        value = columns_of(row).get(column)
        groups["(none)" if value is None else str(value)].append(index)
    return {value: {"rows": len(indices), key: of_rows(indices)} for value, indices in sorted(groups.items())}


def require_by(by: Sequence[str], rows: Iterable[Record]) -> None:
    """Raise DataError unless some row has each column of `by`. The rows are given as their columns."""
    present = list(dict.fromkeys(name for row in rows for name, value in row.items() if is_kept(name, value)))
    if absent := next((column for column in by if column not in present), None):
        hint = suggestion(absent, present, f"The rows have {', '.join(present)}.")
        raise DataError(f"--by {absent} is no column. {hint}")


def _passes(row: Record, condition: str, reward: str) -> float | None:
    scores = [score for one in samples(row, condition) if (score := one["scores"][reward]) is not None]
    return float(max(scores) >= 1) if scores else None


def one_answer(rows: Sequence[Record]) -> Record | None:
    """Return the answer that a model gives to nearly everything, and its share, unless the solutions are as alike."""
    answers = Counter(_short_answer(one["completion"]) for row in rows for one in samples(row, WHOLE))
    ((answer, count),) = answers.most_common(1)
    share, usual = count / answers.total(), max(Counter(_short_answer(str(row["solution"])) for row in rows).values())
    is_stuck = len(rows) >= _FEWEST_ROWS and share >= max(_NEARLY_ALL, usual / len(rows) + _MORE_THAN_SOLUTIONS)
    return {"answer": answer, "share": share} if is_stuck else None


@functools.lru_cache(maxsize=1 << 16)  # answers repeat, and each saving of the result asks again
def _short_answer(text: str) -> str:
    """Return the final answer without its reasoning, its decoration, or the text that follows an option's letter."""
    answer = undecorated(" ".join(statements(" ".join(final_answers(text)))))
    return (letter[1] if (letter := _OPTION_LETTER.match(answer)) else answer).casefold().strip(" .!。")
