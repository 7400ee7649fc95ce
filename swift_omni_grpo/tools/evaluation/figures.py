"""Works out what follows from a result's rows: its figures with their intervals, overall and by column."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

from swift_omni_grpo.rewards.answers import final_answers, statements, undecorated
from swift_omni_grpo.tools.evaluation.error_rates import STANDARD
from swift_omni_grpo.tools.evaluation.intervals import Statistic, estimate, mean_of
from swift_omni_grpo.tools.evaluation.measures import measures
from swift_omni_grpo.tools.evaluation.results import WHOLE
from swift_omni_grpo.tools.evaluation.saved import Record, clips_of, grouped, samples

_OPTION_LETTER = re.compile(r"\(?([A-Z])[.):](?:\s|$)")
_FEWEST_ROWS, _NEARLY_ALL, _MORE_THAN_SOLUTIONS = 8, 0.9, 0.05


def figures(record: Record, rows: list[Record], by: Sequence[str], normalizer: str | None) -> Record:
    """Return the keys that a result has beside its means."""
    normalizer, clips = normalizer or STANDARD, clips_of(rows)
    statistics: dict[str, dict[str, Statistic]] = {}
    for condition in record["conditions"]:
        found = measures(rows, record["scores"], condition, normalizer)
        for reward in record["scores"] if (count := record["num_samples"]) > 1 else ():
            found[f"{reward} pass@{count}"] = mean_of([_passes(row, condition, reward) for row in rows])
        for name, statistic in found.items():
            statistics.setdefault(name, {})[condition] = statistic

    def of_rows(places: Sequence[int]) -> Record:
        own = [clips[place] for place in places]
        return {
            name: {condition: estimate(own, [statistic[places]]) for condition, statistic in conditions.items()}
            for name, conditions in statistics.items()
        }

    return {
        "figures": of_rows(range(len(rows))),
        "clips": len(set(clips)),
        "one_answer": one_answer(rows),
        "normalizer": normalizer if "wer" in statistics else None,
        "by": {
            column: {value: {"rows": len(own), "figures": of_rows(own)} for value, own in grouped(rows, column).items()}
            for column in by
        },
    }


def _passes(row: Record, condition: str, reward: str) -> float | None:
    scores = [score for one in samples(row, condition) if (score := one["scores"][reward]) is not None]
    return float(max(scores) >= 1) if scores else None


def one_answer(rows: Sequence[Record]) -> Record | None:
    """Return the answer that a model gives to nearly everything, and its share, unless the solutions are as alike."""
    answers = Counter(_gist(one["completion"]) for row in rows for one in samples(row, WHOLE))
    ((answer, count),) = answers.most_common(1)
    share, usual = count / answers.total(), max(Counter(_gist(str(row["solution"])) for row in rows).values())
    is_stuck = len(rows) >= _FEWEST_ROWS and share >= max(_NEARLY_ALL, usual / len(rows) + _MORE_THAN_SOLUTIONS)
    return {"answer": answer, "share": share} if is_stuck else None


@functools.lru_cache(maxsize=1 << 16)  # answers repeat, and each saving of the result asks again
def _gist(text: str) -> str:
    """Return the final answer without its reasoning, its decoration, or the text that follows an option's letter."""
    answer = undecorated(" ".join(statements(" ".join(final_answers(text)))))
    return (letter[1] if (letter := _OPTION_LETTER.match(answer)) else answer).casefold().strip(" .!。")
