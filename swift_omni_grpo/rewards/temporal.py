"""Scores time spans: those in an answer (`omni_temporal_iou`, `omni_temporal_iou_r1`), and those fetched by tools."""

import math
import re
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, listed, statements, undecorated, unusable
from swift_omni_grpo.rewards.hedges import is_hedged
from swift_omni_grpo.rewards.number import clock_seconds
from swift_omni_grpo.rewards.numerals import as_digits
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.utils.rows import TOOL_CALLS

Spans = tuple[tuple[float, float], ...]

_AMOUNT = r"(?:\d{1,9}(?:\.\d{1,30})?|\.\d{1,30})(?!\d)"
_UNITS = {
    3600: "hours?|hrs?|h|小时|时",
    60: "minutes?|mins?|m|分钟|分",
    1: "seconds?|secs?|s|秒钟|秒",
    0.001: "milliseconds?|ms|毫秒",
}
_WITH_UNITS = "".join(rf"(?:\s?({_AMOUNT})\s?(?:{names})(?![a-z]))?" for names in _UNITS.values())
_TIME = re.compile(
    rf"(?<![a-z\d])(?<!\d\.)(?=\.?\d)(?:(?P<clock>\d{{1,3}}(?::\d\d){{1,2}}(?:\.\d{{1,9}}|(?<=:\d\d:\d\d),\d{{3}}(?![\d:]))?)"
    rf"(?:\s?(?:{_UNITS[1]})(?![a-z]))?|{_WITH_UNITS}(?(2)|(?(3)|(?(4)|(?(5)|(?P<bare>{_AMOUNT}))))))",
    re.I,
)
_FILLER = re.compile(r"[\s'()\[\]<>:=第]|\b(?:the|at|about|around)\b", re.I)
_JOINS = re.compile(
    r"(?:开始)?[,~\u2010-\u2015→-]{0,3}(?:to|and|until|till|through|到|至|和)?(?:end(?:s|ing|time)?|结束(?:时间|于)?)?",
    re.I,
)
_OBJECT = re.compile(r"(?<=\{)[^{}]{1,400}(?=\})|^\W*end[^,]{1,40},[^,]{1,60}$", re.I)


def _seconds(time: re.Match[str], bare_unit: float = 1) -> float:
    if time["clock"]:
        return float(clock_seconds(time["clock"].replace(",", ".")))
    if time["bare"]:
        return float(time["bare"]) * bare_unit
    return sum(float(amount) * unit for amount, unit in zip(time.groups()[1:5], _UNITS, strict=True) if amount)


def _span(start: re.Match[str], end: re.Match[str]) -> tuple[float, float] | None:
    """Return the span between two times in seconds, or None unless the text between them joins them."""
    between = start.string[start.end() : end.start()]
    joint = _FILLER.sub("", between)
    if not (between.isspace() or (joint and _JOINS.fullmatch(joint))):
        return None
    units = [unit for amount, unit in zip(end.groups()[1:5], _UNITS, strict=True) if amount]
    return _seconds(start, units[0] if len(units) == 1 else 1), _seconds(end)  # "1 to 2 minutes"


def _merged(spans: list[tuple[float, float]]) -> Spans | None:
    """Return the spans sorted, with overlaps merged. Return None if there are none, or one runs backwards."""
    if not spans or not all(start <= end < math.inf for start, end in spans):
        return None
    merged: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return tuple(merged)


def _spans_in(text: str) -> list[tuple[float, float]]:
    """Return the spans that a text's times form, each time in one span at most."""
    spans: list[tuple[float, float]] = []
    start = None
    for time in _TIME.finditer(text):
        if span := start and _span(start, time):
            spans.append(span)
        start = None if span else time
    return spans


def _start_first(fields: re.Match[str]) -> str:
    return ",".join(sorted(fields[0].split(","), key=lambda field: ("start" not in field, "end" not in field)))


def read_spans(text: str) -> Spans | None:
    """Return the (start, end) spans that `text` gives, in seconds, or None."""

    def read(answer: str) -> Spans | None:
        stated = undecorated(_OBJECT.sub(_start_first, "; ".join(statements(answer))))
        return None if is_hedged(stated) else _merged(_spans_in(stated) or _spans_in(as_digits(stated)))

    return agreed(map(read, final_answers(text)))


def _stored(solution: object) -> list[tuple[float, float]]:
    """Return the spans in text, in [start, end], in {"start": ..., "end": ...}, or in a list of any of these."""
    items = listed(solution)
    if len(items) == 2 and isinstance(items[0], int | float) and isinstance(items[1], int | float):
        return [(max(float(items[0]), 0.0), float(items[1]))]
    if isinstance(solution, list | tuple) and all(parts := [_stored(item) for item in items]):
        return [span for part in parts for span in part]
    if isinstance(solution, dict) and {"start", "end"} <= solution.keys():
        return _stored([solution["start"], solution["end"]])
    return list(read_spans(str(solution)) or ())


def gold_spans(solution: object) -> Spans | None:
    """Return a solution's merged spans in seconds, or None if it has no valid ones."""
    return _merged(_stored(solution))


def _both(name: str, completion: str, solution: object) -> tuple[Spans | None, Spans]:
    """Return the completion's spans and the solution's. A solution without any raises DataError."""
    if (gold := gold_spans(solution)) is None:
        raise unusable(name, solution, "[2.5, 7.0], the start first")
    return read_spans(completion), gold


def _iou(answer: Spans, gold: Spans) -> float:
    if answer == gold:  # exactly 1, and defined for an instant too
        return 1.0
    shared = sum(max(min(a[1], g[1]) - max(a[0], g[0]), 0) for a in answer for g in gold)
    either = sum(end - start for start, end in answer + gold) - shared
    return min(shared / either, 1.0) if either > 0 else 0.0


@reward
def omni_temporal_iou(completion: str, solution: object) -> float:
    """Return the time that the completion's spans share with the solution's, over the time that either covers."""
    answer, gold = _both("omni_temporal_iou", completion, solution)
    return _iou(answer, gold) if answer else NO_ANSWER


@reward
def omni_evidence(completion: str, evidence: object, rollout_infos: dict[str, Any]) -> float | None:
    """Return the time that the fetched spans share with the row's evidence, over the time that either covers.

    A row without evidence gets no score.
    """
    if evidence is None or evidence in ("", []):
        return None
    if (gold := gold_spans(evidence)) is None or any(start == end for start, end in gold):
        raise DataError(f"omni_evidence cannot use the evidence {evidence!r:.200}. Write it as [2.5, 7.0], in seconds.")
    fetched = _merged([tuple(call["span"]) for call in rollout_infos.get(TOOL_CALLS, ()) if call["span"]])
    return _iou(fetched, gold) if fetched else 0.0


@reward
def omni_temporal_iou_r1(completion: str, solution: object, duration: object) -> float:
    """Return Time-R1's reward: IoU x (1 - |start error| / duration) x (1 - |end error| / duration)."""
    answer, gold = _both("omni_temporal_iou_r1", completion, solution)
    time = _TIME.fullmatch(str(duration).strip())
    if time is None or not (seconds := _seconds(time)):
        raise DataError(
            f"omni_temporal_iou_r1 cannot use the duration {duration!r}. Give each row its clip's length in seconds, "
            "or use omni_temporal_iou, which needs none."
        )
    if not answer:
        return NO_ANSWER
    errors = abs(answer[0][0] - gold[0][0]), abs(answer[-1][1] - gold[-1][1])
    # Each factor is floored, or two errors beyond the duration would multiply to a gain.
    return _iou(answer, gold) * math.prod(max(1 - error / seconds, 0.0) for error in errors)
