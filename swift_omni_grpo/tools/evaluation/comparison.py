"""Two results on the same rows: the paired differences, and the rows that changed."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.evaluation import error_rates, intervals
from swift_omni_grpo.tools.evaluation.figures import Record, columns_of, edits, grouped, is_speech, under
from swift_omni_grpo.utils.wording import suggestion

FORMAT = 1
Pair = tuple[Record, Record]


def compare(first: Record, second: Record, by: Sequence[str], condition: str) -> Record:
    """Differences are the second less the first."""
    rewards = [name for name in first["scores"] if name in second["scores"]]
    if not rewards:
        had = " and ".join(", ".join(one["scores"]) for one in (first, second))
        raise DataError(f"The two share no reward: they have {had}. Evaluate both with the same --reward_funcs.")
    if not all(condition in one["conditions"] for one in (first, second)):
        shared = [name for name in first["conditions"] if name in second["conditions"]]
        raise DataError(f"Not both have the condition {condition}. They share {', '.join(shared)}.")
    pairs = _paired(first["rows"], second["rows"])
    columns = [columns_of(a) | {name: v for name, v in columns_of(b).items() if v is not None} for a, b in pairs]
    present = list(dict.fromkeys(name for own in columns for name, value in own.items() if value is not None))
    by = by or list(first.get("by", {}) | second.get("by", {}))
    if absent := next((column for column in by if column not in present), None):
        raise DataError(
            f"--by {absent} is in neither result. {suggestion(absent, present, 'They have ' + ', '.join(present))}"
        )
    stored = second.get("normalizer") or first.get("normalizer")
    normalizer = stored or error_rates.pick_normalizer(b["solution"] for _, b in pairs if is_speech(b))

    def measure(own: list[Pair]) -> Record:
        found = {reward: _of_reward(own, reward, condition) for reward in rewards}
        speech = [pair for pair in own if any(map(is_speech, pair))]
        found |= {rate: _of_rate(speech, rate, condition, normalizer) for rate in error_rates.RATES if speech}
        return {"rows": len(own), "differences": {name: one for name, one in found.items() if one}}

    groups = {column: grouped(pairs, [own.get(column) for own in columns]) for column in by}
    return {
        "format": FORMAT,
        "checkpoints": [first["checkpoint"], second["checkpoint"]],
        "condition": condition,
        "unpaired": [len(one["rows"]) - len(pairs) for one in (first, second)],
        "normalizer": normalizer if any(is_speech(b) for _, b in pairs) else None,
        **measure(pairs),
        "by": {column: {value: measure(own) for value, own in values.items()} for column, values in groups.items()},
        "changed": [row for pair in pairs if (row := _changed(pair, rewards, condition))],
    }


def _paired(first: list[Record], second: list[Record]) -> list[Pair]:
    """By id if every row has its own; else by its place in the source, or in older results by its line."""

    def keys(rows: list[Record], name: str) -> list[Any]:
        seen: Counter[str] = Counter()
        found = []
        for row in rows:
            seen[key := str(row.get(name))] += 1
            found.append((key, seen[key]))
        return found

    def tells_apart(name: str) -> bool:
        return all(
            len({str(row.get(name)) for row in rows if row.get(name) is not None}) == len(rows)
            for rows in (first, second)
        )

    name = next(filter(tells_apart, ("id", "index")), "line")
    others = dict(zip(keys(second, name), second, strict=True))
    pairs = [(row, others[key]) for key, row in zip(keys(first, name), first, strict=True) if key in others]
    if not pairs:
        raise DataError(f"The two have no row in common, by their {name}. Evaluate both on one data set.")
    if odd := next(((a, b) for a, b in pairs if a["solution"] != b["solution"]), None):
        raise DataError(
            f"The two are of different rows: the {name} {odd[0][name]} has the solution {odd[0]['solution']!r:.60} in "
            f"one and {odd[1]['solution']!r:.60} in the other. Evaluate both on one data set."
        )
    return pairs


def _of_reward(pairs: list[Pair], reward: str, condition: str) -> Record | None:
    scores = [both for pair in pairs if None not in (both := [under(row, condition)["scores"][reward] for row in pair])]
    if not scores:
        return None
    first, second = zip(*scores, strict=True)
    return _difference(fmean(first), fmean(second), intervals.of_difference(first, second), len(scores))


def _of_rate(pairs: list[Pair], rate: str, condition: str, normalizer: str) -> Record | None:
    first, second = ([edits(pair[side], rate, condition, normalizer) for pair in pairs] for side in (0, 1))
    if not (total := sum(lengths := [length for _, length in first])):
        return None
    interval = intervals.of_ratio([b - a for (a, _), (b, _) in zip(first, second, strict=True)], lengths)
    return _difference(sum(a for a, _ in first) / total, sum(b for b, _ in second) / total, interval, len(pairs))


def _difference(first: float, second: float, interval: intervals.Interval, rows: int) -> Record:
    return {"first": first, "second": second, "difference": second - first, "interval": interval, "rows": rows}


def _changed(pair: Pair, rewards: list[str], condition: str) -> Record | None:
    first, second = (under(row, condition) for row in pair)
    scores = {name: [first["scores"][name], second["scores"][name]] for name in rewards}
    if not (scores := {name: both for name, both in scores.items() if None not in both and both[0] != both[1]}):
        return None
    about = {name: pair[1].get(name, pair[0].get(name)) for name in ("id", "line", "solution")}
    return about | {"scores": scores, "completions": [first["completion"], second["completion"]]}
