"""`omni_number` and `omni_relative_error`: one quantity, exact or near."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, references, statements, undecorated
from swift_omni_grpo.rewards.doubt import asserted
from swift_omni_grpo.rewards.numerals import SCALES, as_digits, improper
from swift_omni_grpo.rewards.registry import reward

_FRACTION = re.compile(r"(-?)\\[dt]?frac(?:\{(-?[\d.]{1,30})\}\{([\d.]{1,30})\}|(\d)(\d))")
_NUMBER = re.compile(
    r"(?P<minus>(?<![a-z\d%])-[€£¥]?)?(?<![a-z\d^])(?<!\^-)(?<!\d\.)"
    r"(?:(?P<clock>\d{1,3}(?::[0-5]\d){1,2}(?:\.\d{1,9})?(?!\d))"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3}){1,12}(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
    r"(?:(?:e|\s?(?:[x\u00d7·]|\\times|\\cdot)\s?10\^)(?P<power>[-+]?\d{1,3})(?!\d)|\s?/\s?(?P<under>\d+(?:\.\d+)?))?)"
    rf"(?:\s?(?P<scale>{'|'.join(SCALES)})(?![克米瓦赫分]))?(?P<percent>\s?(?:\\?%|per ?cent))?",
    re.I,
)
# Arithmetic that changes the value of the digits beside it (omni_math evaluates such things), a bound, or a number
# that only describes something else, as in "the 10-second clip".
_NOT_THE_VALUE = re.compile(
    r"\d\s?[\^+](?!\\circ)|\d[kx]\b|\\(?:[dt]?frac|[lg]eq?|pm)|[√π<>≤≥±|]|\d-[a-z]|以[上下]|[至最][少多]|[少多小大]于|超过"
    r"|(?<![a-z])(?:sqrt|pi|log|ln|sin|cos|tan|exp|root|squared|cubed|half|dozen)(?![a-z])"
    r"|\b(?:the|over|under|above|below|up to|almost|nearly) \d",
    re.I,
)
_MOST_DIGITS, _MOST_NUMBERS = 60, 200


class Quantity(NamedTuple):
    value: Fraction
    is_percent: bool


def clock_seconds(clock: str) -> Fraction:
    return sum((Fraction(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))), Fraction())


def _quantity(match: re.Match[str]) -> Quantity | None:
    if len(match.group()) > _MOST_DIGITS or not Fraction(match["under"] or 1):
        return None
    value = clock_seconds(match["clock"]) if match["clock"] else Fraction(match["digits"].replace(",", ""))
    value *= Fraction(10) ** int(match["power"] or 0) * SCALES.get((match["scale"] or "").casefold(), 1)
    value /= Fraction(match["under"] or 1)
    return Quantity(-value if match["minus"] else value, bool(match["percent"]))


def _quantities(clause: str) -> set[Quantity | None]:
    results = [re.split("(?<![<>!])=", part)[-1] for part in clause.split(" and ")]  # of "3 + 4 = 7", the 7
    if any(_NOT_THE_VALUE.search(_NUMBER.sub(lambda m: "0" if m["power"] else m.group(), part)) for part in results):
        return {None}
    return {_quantity(match) for part in results for match in _NUMBER.finditer(part)}


def _stated(statement: str) -> Quantity | None:
    text = _FRACTION.sub(lambda m: f" {m[1]}{m[2] or m[4]}/{m[3] or m[5]}", statement)
    text = re.sub(r"(?<=\d)\*(?=\d)", "\u00d7", improper(text))
    text = as_digits(undecorated(text.replace("\\,", ",").replace("\\!", "").replace("\\$", "")))
    return agreed(asserted(text, _quantities)) if len(_NUMBER.findall(text)) <= _MOST_NUMBERS else None


def read_number(text: str) -> Quantity | None:
    """The one number that `text` commits to."""
    return agreed(_stated(part) for answer in final_answers(text) for part in statements(answer))


def _pairs(name: str, completion: str, solution: object) -> list[tuple[Fraction, Fraction]]:
    """(answer, gold) in the gold's unit. Where only one has a percent sign, 50% meets both 50 and 0.5."""
    golds, answer = references(name, solution, read_number, "42 or '3.14'"), read_number(completion)
    if answer is None:
        return []
    return [
        (answer.value * factor, gold.value)
        for gold in golds
        for factor in {Fraction(1), Fraction(100) ** (gold.is_percent - answer.is_percent)}
    ]


def _same(answer: Fraction, gold: Fraction) -> bool:
    step = Fraction(1, 100)
    if 0 < abs(gold) < step:  # two decimals would make it equal to 0, so keep two significant digits
        while abs(gold) < 10 * step:
            step /= 10
    rounded = [math.floor(abs(value) / step + Fraction(1, 2)) * (-1 if value < 0 else 1) for value in (answer, gold)]
    return rounded[0] == rounded[1]


@reward
def omni_number(completion: str, solution: object) -> float:
    """1 if the completion's number equals the solution's at two decimals, else 0."""
    pairs = _pairs("omni_number", completion, solution)
    return float(any(_same(*pair) for pair in pairs)) if pairs else NO_ANSWER


@reward
def omni_relative_error(completion: str, solution: object) -> float:
    """1 - |answer - solution| / |solution|, floored at 0. Only 0 scores against a solution of 0."""
    pairs = _pairs("omni_relative_error", completion, solution)
    scores = [1 - abs(answer - gold) / abs(gold) if gold else answer == 0 for answer, gold in pairs]
    return float(max(0, *scores)) if pairs else NO_ANSWER
