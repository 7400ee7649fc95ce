"""Rewrites numbers that are spelt out, in English or Chinese, as digits."""

import re
from fractions import Fraction

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())} | {"a": 1, "once": 1, "twice": 2, "thrice": 3}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"\u3007": 0, "两": 2}
_LARGE = {f"{name}illion": 1000**power for power, name in enumerate(["m", "b", "tr", "quadr", "quint"], 2)}
SCALES: dict[str, int | Fraction] = {"dozen": 12, "hundred": 100, "thousand": 1000, "lakh": 10**5, "crore": 10**7}
SCALES |= _LARGE | {"k": 1000, "mn": 10**6, "bn": 10**9, "‰": Fraction(1, 1000), "per mille": Fraction(1, 1000)}
_PLACES = {"亿": 10**8, "万": 10**4, "千": 1000, "百": 100, "十": 10}
SCALES |= _PLACES
_ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
_DENOMINATORS = {word: value for value, word in enumerate(_ORDINALS.split(), 3)}
_DENOMINATORS |= {"half": 2, "halve": 2, "quarter": 4, "sixteenth": 16, "hundredth": 100, "thousandth": 1000}
_GROUPS = {"thousand": 1000} | _LARGE

_UNDER_100 = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{'|'.join(_SMALL.split()[1:10])}))?|{_SMALL.replace(' ', '|')})\b"
)
_ENGLISH = re.compile(
    r"(?P<pronoun>\b(?:in|no|an?|the|this|that|which|each|every|any)(?: (?!is\b)\w+)? one\b(?! time)|\bat once"
    r"|\bone (?:of|can|would|moment)\b)|\b(?:once|twice|thrice)\b(?! (?:as|again|more|the|an?|it|you|we)\b)"
    rf"|\b(?:{_UNDER_100}|a(?= (?:dozen|hundred|{'|'.join(_GROUPS)})\b))"
    rf"(?: (?:hundred|{'|'.join(_GROUPS)})\b(?: (?:and )?{_UNDER_100})?){{0,6}}",
    re.I,
)
_DIGIT = f"[{''.join(_DIGITS)}]"
# Words that merely hold a numeral. A lone 一 is mostly an article: it counts before a last measure word, or after 有.
_IDIOM = (
    "零下|一[共起些直定样般下致切边旦]|[唯统之同]一|十分(?![钟之\\d])|(?<![有共])一(?=[^\\W十百千万亿点分公小毫厘]\\w)"
)
_CHINESE = re.compile(
    rf"{_IDIOM}|(?<!\d)(?P<whole>(?:{_DIGIT}|[几数]?十)(?:{_DIGIT}|[十百万亿]|千(?![克米瓦赫卡焦帕])){{0,24}})"
    rf"(?:点(?P<part>{_DIGIT}{{1,12}}))?"
)
_ROUGHLY = re.compile(
    r"[几数]|(?:^|(?<=[十百千万亿]))[一二两三四五六七八九]{2}(?:$|[十百千万亿])"
)  # 三四个 is three or four
_PARTS = re.compile(r"([百千万]|\d{1,12})分之(\d{1,12}(?:\.\d{1,12})?)")
_NAMED_PARTS = re.compile(
    rf"(?<![\w.,/])(?:(?P<count>\d{{1,9}})[ -](?P<many>{'|'.join(_DENOMINATORS)})s\b"
    rf"|(?:1|an?(?= \w+(?: of\b|\W*$))|(?<=\d and )a)[ -](?P<one>{'|'.join(_DENOMINATORS)})\b)|^(?:half|1半)(?=\W*$)",
    re.I,
)
_POINT = re.compile(r"(?<=\d) point((?: \d{1,2}\b){1,12})", re.I)
_MIXED = re.compile(r"(?<![\d.,/])(\d{1,9})(?: |(?i: and )|又)(\d{1,9})/(\d{1,9})(?!\.?\d)")


def improper(text: str) -> str:
    """Return `text` with mixed numbers as improper fractions, such as 1 1/2 as 3/2."""
    return _MIXED.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", text)


def _english(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall("[a-z]+", match.group().lower()):
        if word == "hundred":
            group *= 100
        elif word in _GROUPS:
            total, group = total + group * _GROUPS[word], 0
        else:
            group += _VALUES.get(word, 0)
    return match["pronoun"] or str(total + group)


def _chinese_whole(text: str) -> int:
    if all(character in _DIGITS for character in text):
        return int("".join(str(_DIGITS[character]) for character in text) or 0)
    unit = next(unit for unit in _PLACES if unit in text)
    high, _, low = text.partition(unit)
    scale = _PLACES[unit]
    rest = _chinese_whole(low) * (scale // 10 if low in _DIGITS else 1)  # 一万五 is 15,000
    return (_chinese_whole(high) or 1) * scale + rest


def _chinese(match: re.Match[str]) -> str:
    if not match["whole"]:
        return match.group()
    if _ROUGHLY.search(match["whole"]):
        return "几"
    decimals = "".join(str(_DIGITS[digit]) for digit in match["part"] or "")
    return f"{_chinese_whole(match['whole'])}.{decimals}".rstrip(".")


def _named_part(match: re.Match[str]) -> str:
    if re.search(r"\D and $", match.string[max(match.start() - 6, 0) : match.start()]):  # "an hour and a half"
        return match[0]
    return f"{match['count'] or 1}/{_DENOMINATORS.get((match['many'] or match['one'] or '').lower(), 2)}"


def as_digits(text: str) -> str:
    """Return `text` with spelt-out numbers as digits.

    'twenty-one' and 二十一 become 21, 'a third' and 三分之一 1/3, 百分之五 5%, and 负三 -3.
    """
    text = _CHINESE.sub(_chinese, _ENGLISH.sub(_english, text.replace("分之", "分之 ")))
    text = _NAMED_PARTS.sub(_named_part, _POINT.sub(lambda m: "." + m[1].replace(" ", ""), text))
    text = text.replace("分之 ", "分之")
    text = _PARTS.sub(lambda m: f"{m[2]}%" if m[1] == "百" else f"{m[2]}/{_PLACES.get(m[1], m[1])}", text)
    return re.sub(r"(?:\b(?:minus|negative)[ -]|负的?|零下) ?(?=[\uff04€£¥]?\.?\d)", " -", text, flags=re.I)
