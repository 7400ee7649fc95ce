"""Finds the unit that follows a number, and converts between units with Pint."""

import functools
import re
from collections.abc import Collection
from fractions import Fraction
from typing import Any, NamedTuple

from swift_omni_grpo.rewards.answers import after_boxes, final_answers, undecorated
from swift_omni_grpo.rewards.nouns import nouns_after, nouns_differ

# Pint has no Chinese names or money, and reads some everyday spellings as other units.
_ALIASES = {
    alias: name
    for name, aliases in {
        "km": "千米 公里", "m": "米", "dm": "分米", "cm": "厘米 公分", "mm": "毫米", "um": "微米", "nm": "纳米",
        "li": "里", "mile": "英里", "foot": "英尺", "inch": "英寸", "hectare": "公顷", "mu_of_land": "亩",
        "kg": "千克 公斤 kilo kilos", "g": "克", "mg": "毫克", "tonne": "吨", "jin": "斤", "lb": "磅",
        "liter": "升 公升", "mL": "毫升 ML", "ms": "毫秒", "s": "秒 秒钟", "minute": "分 分钟", "hour": "时 小时 钟头",
        "day": "天", "week": "周 星期", "month": "月", "year": "年 岁 yrs", "Hz": "赫 赫兹", "kHz": "千赫 千赫兹",
        "dB": "分贝", "W": "瓦 瓦特", "kW": "千瓦", "kWh": "千瓦时", "V": "伏 伏特", "ampere": "安培", "N": "牛顿",
        "J": "焦 焦耳", "kJ": "千焦", "cal": "卡 卡路里", "kcal": "千卡 大卡", "Pa": "帕", "kPa": "千帕",
        "degree": "° 度", "degC": "°C C 摄氏度 centigrade", "degF": "°F F 华氏度", "kph": "kmh kmph", "kB": "KB",
        "dollar": "\uff04 美元", "cent": "美分", "euro": "€ 欧元", "sterling": "£ 英镑", "yuan": "¥ 元 块钱 rmb",
        "yen": "日元",
    }.items()
    for alias in aliases.split()
}  # fmt: skip
_DEFINITIONS = (
    "li = 500 m", "jin = 500 g", "mu_of_land = hectare / 15", "dollar = [dollar] = USD", "cent = dollar / 100",
    "euro = [euro] = EUR", "sterling = [sterling] = GBP", "yuan = [yuan] = CNY", "yen = [yen] = JPY",
)  # fmt: skip
# With a prefix on any unit, "cats" would be hundredths of an atmosphere, and "pins" pico-inches.
_TAKES_PREFIX = re.compile(
    r"meter|gram|second|liter|hertz|(?:watt|ampere)(?:_hour)?|volt|joule|pascal|newton|byte|bit|mole|molar|calorie"
    r"|ohm|farad|electron_volt|bar|baud|tesla|henry|coulomb"
)
_LOGARITHMIC = ("decibel", "decade", "octave", "neper")
_POWERS = {"square": 2, "squared": 2, "sq": 2, "平方": 2, "cubic": 3, "cubed": 3, "立方": 3}

_CHINESE = "|".join(sorted((alias for alias in _ALIASES if alias >= "一"), key=len, reverse=True))
_FACTOR = (
    r"(?:(square|sq|cubic)\.? |(平方|立方))?"
    rf"((?:(?:nautical|metric|fluid|light)[ -])?[A-Za-zμΩÅ]{{1,24}}|°[CF]?|[\uff04€£¥]|{_CHINESE})"
    r"(?:\^?(-?[1-4])(?!\d)| (squared|cubed))?"
)
_PER = r" ?/ ?| per | an? (?=hour|minute|second|day)|每"
_UNIT = re.compile(rf"[ ~(个]{{0,3}}(?P<unit>{_FACTOR}(?:(?:{_PER}|·| (?=\w{{1,3}}\^-)){_FACTOR}){{0,3}}|[^\W\d_])")
_DEGREES = re.compile(r"(?:°|\^\\circ|\bdeg(?:rees?)?\b)(?: ?(c(?:elsius|entigrade)?|f(?:ahrenheit)?)\b)?", re.I)
_NO_UNIT = re.compile(
    r" (?:is|was|are|as|at|in(?! [a-z]+s\W*$)|and|so|for|of|to|exactly|total) [a-z]| (?:exactly|total)\b|左右|整", re.I
)


class Unit(NamedTuple):
    """The word after a number as it is written, and the nouns that the number counts if that word is no measure."""

    written: str
    nouns: frozenset[str] = frozenset()


def unit_after(text: str, is_one: bool = False) -> Unit:
    """Return the unit or the counted noun with which `text` opens. It is written as "" if there is none."""
    text = _DEGREES.sub(lambda match: "°" + (match[1] or "")[:1].upper(), text)
    match = None if _NO_UNIT.match(text) else _UNIT.match(re.sub(r"^ (?:of an?|in) (?=[a-z])", " ", text))
    return Unit(match["unit"] if match else "", nouns_after(text, is_one))


def only_unit(latex: str) -> frozenset[Unit]:
    """Return the measure or the counted noun in a text that holds nothing else, or an empty set."""
    text = undecorated(re.sub(r"\\[ ,;:!]|~", " ", latex))
    unit = unit_after(f" {text}")
    return frozenset([unit] if text and unit.written == text and (unit.nouns or _expression(text)) else [])


def units_after_boxes(text: str) -> frozenset[Unit]:
    """Return the units that stand outside the final answer's boxes, as in `\\boxed{5} kg`."""
    return frozenset(unit for answer in final_answers(text) for rest in after_boxes(answer) for unit in only_unit(rest))


@functools.cache
def _registry() -> Any:
    import pint

    registry: Any = pint.UnitRegistry(non_int_type=Fraction, on_redefinition="ignore")
    for definition in _DEFINITIONS:
        registry.define(definition)
    return registry


def _name(word: str) -> str | None:
    """Return Pint's name for a word. Case counts where it can, as in mW and MW."""
    for spelling, case_sensitive in ((word, True), (word.lower(), True), (word.lower(), False)):
        spelling = re.sub("[ -]", "_", _ALIASES.get(spelling, spelling))
        for prefix, name, _ in _registry().parse_unit_name(spelling, case_sensitive):
            if not prefix or _TAKES_PREFIX.fullmatch(name):
                return prefix + name
    return None


@functools.lru_cache(maxsize=1024)
def _expression(unit: str) -> str | None:
    """Return a unit in Pint's names, so that no text of a completion reaches its parser. None for a counted noun."""
    factors = []
    for sign, part in zip((1, -1, -1, -1), re.split(_PER, unit), strict=False):
        for before, chinese, word, exponent, after in re.findall(_FACTOR, part):
            if name := _name(word):
                factors.append(f"{name} ** {sign * int(exponent or _POWERS.get(before or chinese or after, 1))}")
            elif sign > 0:
                return None
    return " * ".join(factors).removesuffix(" ** 1") or None


def disagree(units: Collection[Unit], others: Collection[Unit]) -> bool:
    """Return whether both sides name measures, or both count nouns, and they have none in common."""
    pairs = [(a, b) for a in units for b in others if bool(_expression(a.written)) == bool(_expression(b.written))]
    # The same letters in another order are a product, as in 2gh and 2hg.
    products = any(sorted(a.written) == sorted(b.written) and a.written != b.written for a, b in pairs)
    return bool(pairs) and not products and all(converted(Fraction(1), *pair) != 1 for pair in pairs)


def converted(value: Fraction, unit: Unit, target: Unit) -> Fraction | None:
    """Return `value` in the unit `target`, or None if the two measure or count different things."""
    if unit == target:
        return value
    ours, theirs = _expression(unit.written), _expression(target.written)
    if ours is None and theirs is None and nouns_differ(unit.nouns, target.nouns):
        return None
    if ours == theirs or {ours, theirs} in ({"degree", "degree_Celsius"}, {"degree", "degree_Fahrenheit"}):
        return value
    if ours is None or theirs is None or any(name in ours + theirs for name in _LOGARITHMIC):
        return None
    registry = _registry()
    # Root units, since angles, bits and counts all have no dimension.
    if registry.get_root_units(ours)[1] != registry.get_root_units(theirs)[1]:
        return None
    try:
        return Fraction(registry.Quantity(value, ours).m_as(theirs))
    except TypeError:  # a temperature, against a difference of temperatures
        return None
