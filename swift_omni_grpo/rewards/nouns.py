"""Finds what a number counts, so that "3 cats" is not taken for "3 dogs".

There is no dictionary, so a word counts as a noun only if it is a plural, follows 1, or follows a measure word.
"""

import re

_NOT_A_NOUN = (
    r"is|are|was|were|has|does|can|seems|appears|remains|an?|the|it|they|this|that|which|as|at|by|for|from|in|of|on|to"
    r"|with|so|but|because|since|t?here|altogether|overall|total|left|present|now|again|each|per|more"
)
_ENGLISH = re.compile(rf"(?: (?!(?:{_NOT_A_NOUN})\b)[a-z-]+){{1,4}}")
_PLURAL = re.compile(r"\b(?:[a-z]{2,}(?<![siu])s|(?:wo)?men|people|children|mice|geese|sheep|deer|fish)\b")
_SINGULAR = re.compile(r"\b[a-z]{3,}(?<!ly)(?<!ed)(?<!\w\wing)(?<![ai]ble)\b")
_CHINESE = re.compile(r" ?[个只位名辆条头匹本张把棵朵架台件颗块]([^\W\d在是的了左以而就都正被a-z]{1,4})")
# These may stand for any other noun.
_GENERAL = re.compile(
    r"(?:time|thing|item|object|one|unit|instance|occurrence|event|piece|kind|type|way|sound|animal|vehicle|instrument"
    r"|people|person|individual)s?|人|动物|东西|物体"
)
_SYNONYMS = {"puppie": "dog", "puppy": "dog", "kitten": "cat", "kid": "child", "children": "child", "bike": "bicycle"}


def nouns_after(text: str, is_one: bool) -> frozenset[str]:
    """Return the nouns of the phrase with which `text` opens, or none if one is general. Chinese gives characters."""
    if chinese := _CHINESE.match(text):
        return frozenset("" if _GENERAL.match(chinese[1]) else chinese[1])
    phrase = _ENGLISH.match(text.lower())
    words = (_SINGULAR if is_one else _PLURAL).findall(phrase[0] if phrase else "")
    stems = [word.removesuffix("s") for word in words]
    return frozenset(() if any(map(_GENERAL.fullmatch, words)) else (_SYNONYMS.get(stem, stem) for stem in stems))


def nouns_differ(nouns: frozenset[str], others: frozenset[str]) -> bool:
    """Return whether both sides name what they count, in one language, and have no noun in common."""
    return any(noun.isascii() == other.isascii() for noun in nouns for other in others) and nouns.isdisjoint(others)
