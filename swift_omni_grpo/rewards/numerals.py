"""Rewrites numbers that are spelt out, in English or Chinese, as digits."""

import re

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())} | {"once": 1, "twice": 2, "thrice": 3}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"\u3007": 0, "两": 2}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES |= {"百万": 10**6, "千万": 10**7, "百": 100, "千": 1000, "万": 10**4, "亿": 10**8}

_UNDER_100 = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{'|'.join(_SMALL.split()[1:10])}))?|{_SMALL.replace(' ', '|')})\b"
)
_ENGLISH = re.compile(
    r"(?P<pronoun>\b(?:in|no|an?|the|this|that|which|each|every|any)(?: (?!is\b)\w+)? one\b(?! time)|\bat once"
    r"|\bone (?:of|can|would|moment)\b)|\b(?:once|twice|thrice)\b(?! (?:as|again|more|the|an?|it|you|we)\b)"
    rf"|\b{_UNDER_100}(?: (?:hundred|thousand|million|billion)\b(?: (?:and )?{_UNDER_100})?){{0,6}}",
    re.I,
)
_DIGIT = f"[{''.join(_DIGITS)}]"
# Words that merely hold a numeral. A lone 一 is mostly an article: it counts before a last measure word, or after 有.
_IDIOM = "零下|一[共起些直定样般下致切边旦]|[唯统之同]一|十分(?![钟之\\d])|(?<![有共])一(?=[^\\W十百千万亿点分]\\w)"
_CHINESE = re.compile(
    rf"{_IDIOM}|(?P<whole>(?:{_DIGIT}|十)(?:{_DIGIT}|[十百万亿]|千(?![克米瓦赫])){{0,24}})(?:点(?P<part>{_DIGIT}{{1,12}}))?"
)
_PARTS = re.compile(r"(百|\d{1,12})分之(\d{1,12}(?:\.\d{1,12})?)")
_MIXED = re.compile(r"(?<![\d.,/])(\d{1,9}) (\d{1,9})/(\d{1,9})(?!\.?\d)")


def improper(text: str) -> str:
    """1 1/2 as 3/2."""
    return _MIXED.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", text)


def _english(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.findall("[a-z]+", match.group().lower()):
        if word == "hundred":
            group *= 100
        elif word in SCALES:
            total, group = total + group * SCALES[word], 0
        else:
            group += _VALUES.get(word, 0)
    return match["pronoun"] or str(total + group)


def _chinese_whole(text: str) -> int:
    if all(character in _DIGITS for character in text):
        return int("".join(str(_DIGITS[character]) for character in text) or 0)
    unit = next(unit for unit in "亿万千百十" if unit in text)
    high, _, low = text.partition(unit)
    scale = SCALES.get(unit, 10)
    rest = _chinese_whole(low) * (scale // 10 if low in _DIGITS else 1)  # 一万五 is 15,000
    return (_chinese_whole(high) or 1) * scale + rest


def _chinese(match: re.Match[str]) -> str:
    if not match["whole"]:
        return match.group()
    decimals = "".join(str(_DIGITS[digit]) for digit in match["part"] or "")
    return f"{_chinese_whole(match['whole'])}.{decimals}".rstrip(".")


def as_digits(text: str) -> str:
    """'twenty-one' and 二十一 as 21, 三分之一 as 1/3, 百分之五 as 5%, 负三 as -3."""
    text = _CHINESE.sub(_chinese, _ENGLISH.sub(_english, text.replace("分之", "分之 ")))
    text = _PARTS.sub(lambda m: f"{m[2]}%" if m[1] == "百" else f"{m[2]}/{m[1]}", text.replace("分之 ", "分之"))
    return re.sub(r"(?:\b(?:minus|negative) |负|零下)(?=\d)", " -", text, flags=re.I)
