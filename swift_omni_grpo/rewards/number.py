"""`omni_number` and `omni_relative_error`: compare one quantity with the solution, exactly or by its distance."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, references, statements, undecorated
from swift_omni_grpo.rewards.hedges import asserted
from swift_omni_grpo.rewards.numerals import SCALES, as_digits, improper
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.units import Unit, converted, unit_after, units_after_boxes

_FRACTION = re.compile(r"(-?)\\[dt]?frac(?:\{(-?[\d.]{1,30})\}\{([\d.]{1,30})\}|(\d)(\d))")
_SCALE = rf"(?:{'|'.join(SCALES)})(?![a-z])(?!(?<=千)[克米瓦赫卡焦帕]|(?<=百)分)"
_NUMBER = re.compile(
    r"(?P<minus>(?<![a-z\d%^])-)?(?:(?P<currency>[\uff04€£¥]) ?(?P<debt>-)?)?(?<![a-z\d^])(?<!\^-)(?<!\d\.)"
    r"(?:(?P<clock>\d{1,3}(?::[0-5]\d){1,2}(?:\.\d{1,9})?(?!\d))"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3}){1,12}(?!\d)|\d+)(?:\.\d+)?|\.\d+)"
    r"(?:(?:e|\s?(?:[x\u00d7·]|\\times|\\cdot)\s?10\^)(?P<power>[-+]?\d{1,3})(?!\d)|\s?/\s?(?P<under>\d+(?:\.\d+)?))?)"
    rf"(?P<scales>(?:\s?{_SCALE}){{0,3}})(?P<percent>\s?(?:\\?%|per ?cent|个百分点))?",
    re.I,
)
# These are searched for in text whose numbers have all become "0". omni_math evaluates arithmetic.
_ARITHMETIC = (
    r"0\s?[\^+](?!\\circ)|0x\b|(?-i:0 ?[MBT](?![\w-])|0[Kbw]\b)|0 ?(?:[mbt]r?il|tn|thou|score)\b|0兆(?![赫瓦帕字])|‱"
    r"|\\(?:[dt]?frac|pm)|[√π±|]|分之|半(?!径)|0[成折打]|[开立]方根?0"
    r"|(?<![a-z])(?:sqrt|pi|log|ln|sin|cos|tan|exp|root|factorial|half|[a-z]{0,12}illions?)(?![a-z])|平方根|根号|次方"
    r"|0 (?:squared|cubed|(?:hundred|thousand|dozen|third|quarter"
    r"|[a-z]{2,12}(?:ie|n|f|r|x|h|d)th(?<!month)(?<!birth))s?\b|grand\b)"
    r"|\b(?:double|triple) 0|0 per (?:hundred|thousand)|0 negative\W*$|0的?[平立]方\W*$"
    r"|0 ?(?:[x\u00d7÷·]|\\?times|\\cdot|\\div) ?\d"
)
_BOUND = (
    r"[<>≤≥≦≧⩽⩾≲≳]|\\(?:[lg](?:eq?|t)|[lg]eqslant)\b"
    r"|\b(?:over|under|above|below|beyond|within|past|up ?to|almost|nearly"
    r"|exceed\w*|surpass\w*|(?:upwards?|excess|short|shy|north|south) of|as (?:many|much|few|little) as"
    r"|min|max) .?0"
    r"|\b(?:m(?:in|ax)imum|(?:upper|lower) (?:bound|limit))\b(?![^0]{0,80}\b(?:is|was|are|be)\b|[^0:]{2,80}:)"
    r"|0[^0]{0,20}\b(?:max|tops|plus|upwards?|at (?:best|worst)"
    r"|and (?:above|over|under|below|higher|lower|more|some|change|counting|a bit))\W*$"
    r"|0 ?(?:ish|odd\W*$|something|plus)|[以之往][上下内外]|[至最顶][少多]|起码|[少多小大高低]于|超过|最[大小高低]0"
    r"|[上下]限0|[近超逾]0|几(?!乎)|0[^\W\d在]{0,3}(?:多(?!边)|余|出头|开外)|0来"
)
_UNCLEAR_SIGN = r"-0|(?:(?<![a-z] )|(?<=\b(?:is|be) )|(?<=\b(?:was|are) )|(?<=equals ))- 0"  # a minus, or a bullet
_DESCRIBES = r"\bthe 0|0-[a-z]"  # as in "the 10-second clip"
_NOT_THE_VALUE = re.compile(f"{_ARITHMETIC}|{_BOUND}|{_UNCLEAR_SIGN}|{_DESCRIBES}", re.I)
_MOST_DIGITS, _MOST_NUMBERS = 60, 200


class Quantity(NamedTuple):
    """A signed value, with the place of its last written digit and each unit that it was given with."""

    value: Fraction
    is_percent: bool
    last_place: Fraction
    units: frozenset[Unit]


def clock_seconds(clock: str) -> Fraction:
    """Return the seconds in a time such as "1:30" or "1:02:03.5"."""
    return sum((Fraction(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))), Fraction())


def _quantity(match: re.Match[str]) -> Quantity | None:
    if len(match.group()) > _MOST_DIGITS or not Fraction(match["under"] or 1):
        return None
    digits = match["clock"] or match["digits"].replace(",", "")
    scale = Fraction(10) ** int(match["power"] or 0)
    scale *= math.prod(SCALES.get(word, 1) for word in re.findall(_SCALE, match["scales"].casefold()))
    value = clock_seconds(digits) * scale / Fraction(match["under"] or 1)
    decimals, significant = len(digits.partition(".")[2]), len(digits.replace(".", "").lstrip("0"))
    if significant > 14:  # a float's rounding error, as in 0.30000000000000004
        decimals -= significant - 6
    unit = unit_after(match["currency"] or match.string[match.end() : match.end() + 80], value == 1)
    if match["clock"] and unit.written.lower() not in ("am", "pm"):
        unit = Unit("s")
    units = frozenset([unit] if unit.written and not match["percent"] else [])
    sign = -1 if match["minus"] or match["debt"] else 1
    return Quantity(sign * value, bool(match["percent"]), scale / Fraction(10) ** decimals, units)


def _values(clause: str) -> set[tuple[Fraction, bool] | None]:
    results = [re.split("(?<![<>!])=", part)[-1] for part in re.split(r" and (?=.*\d)", clause, maxsplit=20)]
    if any(_NOT_THE_VALUE.search(_NUMBER.sub("0", part)) for part in results):  # of "3 + 4 = 7", only the 7 is read
        return {None}
    return {quantity and quantity[:2] for part in results for quantity in map(_quantity, _NUMBER.finditer(part))}


def _mentions(statement: str) -> list[Quantity]:
    """Return each mention of the one value that a statement asserts, or none if it does not assert just one."""
    text = _FRACTION.sub(lambda m: f" {m[1]}{m[2] or m[4]}/{m[3] or m[5]}", statement).replace("\\!", "")
    text = re.sub(r"\\[ ;:!]|\\,(?!\d)|\\quad", " ", text).replace("\\,", ",").replace("\\$", "\uff04")
    text = text.replace("$", "\uff04") if text.count("$") == 1 else text  # a pair of them is LaTeX
    text = re.sub(r"(?<=\bm(?:in|ax))\. | +", " ", undecorated(text), flags=re.I)
    text = improper(as_digits(text))
    matches = list(_NUMBER.finditer(text))
    value = agreed(asserted(text, _values)) if len(matches) <= _MOST_NUMBERS else None
    return [quantity for quantity in map(_quantity, matches if value else ()) if quantity and quantity[:2] == value]


def read_number(text: str) -> Quantity | None:
    """Return the one quantity that `text` commits to, or None."""
    found = [_mentions(part) for answer in final_answers(text) for part in statements(answer)]
    if not all(found) or agreed(mentions[0][:2] for mentions in found) is None:
        return None
    units = frozenset(unit for mentions in found for mention in mentions for unit in mention.units)
    return found[0][0]._replace(units=units or units_after_boxes(text))


def _readings(answer: Quantity, gold: Quantity) -> list[Fraction]:
    """Return what the answer may be worth in the solution's unit. A side without a unit takes the other's."""
    if answer.is_percent != gold.is_percent:
        if answer.units or gold.units:
            return []
        exact = answer.value * Fraction(100) ** (gold.is_percent - answer.is_percent)
        # A solution of 50 may be a percentage without its sign, but one of 0.5 is a share.
        return [exact, answer.value] if gold.is_percent or abs(gold.value) > 1 else [exact]
    values = {converted(answer.value, unit, target) for unit in answer.units for target in gold.units}
    value = agreed(values or [answer.value])
    return [] if value is None else [value]


def _pairs(name: str, completion: str, solution: object) -> list[tuple[Fraction, Quantity]] | None:
    golds, answer = references(name, solution, read_number, "42 or '3.14 kg'"), read_number(completion)
    return None if answer is None else [(value, gold) for gold in golds for value in _readings(answer, gold)]


def _same(answer: Fraction, gold: Quantity) -> bool:
    step = min(Fraction(1, 100), gold.last_place)
    while 0 < abs(gold.value) < 10 * step:
        step /= 10
    ours, theirs = (math.floor(abs(x) / step + Fraction(1, 2)) * (-1 if x < 0 else 1) for x in (answer, gold.value))
    return ours == theirs


@reward
def omni_number(completion: str, solution: object) -> float:
    """Return 1 if the quantities agree to the solution's last digit, two decimals and two significant digits."""
    pairs = _pairs("omni_number", completion, solution)
    return NO_ANSWER if pairs is None else float(any(_same(*pair) for pair in pairs))


@reward
def omni_relative_error(completion: str, solution: object) -> float:
    """Return 1 - |answer - solution| / |solution|, floored at 0. Only 0 scores against a solution of 0."""
    if (pairs := _pairs("omni_relative_error", completion, solution)) is None:
        return NO_ANSWER
    scores = [1 - abs(answer / gold.value - 1) if gold.value else answer == 0 for answer, gold in pairs]
    return float(max([0, *scores]))
