"""Detects the hedges and negations that keep a text from committing to an answer.

The patterns err towards finding one, since a false alarm costs less than rewarding a wrong answer.
"""

import re
from collections.abc import Callable
from typing import Any

OR = r"(?<![a-z])or(?![a-z])|或者|或|还是"
# These void their sentence and all before it.
HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|probably|presumably|might|(?:may|could)(?: \w+)? be|guess\w*|un(?:sure|certain|clear)"
    r"|(?<!most )(?:un)?likely|(?<!no )doubt|actually|wait|sorry|oops|correction|kidding|second thoughts?|i meant?"
    r"|alternatively|(?:scratch|make) that|no idea|hard to (?:say|tell)"
    r"|if (?:i(?:'m| am) (?:wrong|mistaken)|[^.\n]{0,60} instead(?! of)))\b|\?"
    r"|(?:not|n't) (?:\w+ )?(?:sure|certain|know|tell|think|believe|say|true that)\b"
    r"|可能|也可以是|也许|大概|或许|猜|不(?:确定|知道|认为)|无法|其实|等等|更正|吗",
    re.I,
)
_OPEN = rf"{OR}|\b(?:either|if|whether|unless|possible)\b|如果|是否"
CONTRAST = re.compile(r"\b(?:but|however|(?:al)?though)\b|但是?|不过|可是", re.I)
_BUT = rf"{CONTRAST.pattern}|\b(?:also|as well)\b|\btoo\W*$|也"
NEGATION = re.compile(
    r"\b(?:not?|nope|never|neither|nor|none|nothing|cannot|without|hardly|barely|except|unlike|than|instead|wrong"
    r"|incorrect|false|untrue|impossible|(?:anything|everything|all) but|far from|rul\w+ out|(?:exclud|eliminat)\w+"
    r"|reject\w*|opposite|at (?:the )?(?:very )?(?:least|most)|and up)\b"
    r"|n't|~~|≠|!=|\\neq?\b|[不没无未错否]|非(?!常)|排除|除了",
    re.I,
)
_UNDECIDED = re.compile(f"{HEDGE.pattern}|{_OPEN}|{_BUT}", re.I)
_SUPPOSED = re.compile(f"{NEGATION.pattern}|{_OPEN}", re.I)
_SUBJECT = r"(?:(?:it|that|this|which|i)(?:'s| \w+){0,2}? ?|这个?)?"
_RETRACTION = re.compile(rf"\W*(?:{_OPEN}|{_BUT}|{_SUBJECT}(?:{NEGATION.pattern})(?: ?\w+)?[.!)\s]*$)", re.I)
_RESTATED = re.compile(r"\W*(?:(?i:it(?:'s| is| should be))|应该是)\s*([A-J\ue000-\uf8ff]|\d[\d.]*?)\W*$")
REASON = re.compile(r"(?:,? (?:because|since) |,因为)(?:[^.。\n]|\.\d)*")
CLAUSE_END = re.compile(r"[;。\n]|(?<!\d),|,(?!\d)|(?<=[.!])\s|(?=rather than|instead of|而不是|而非)")


def is_hedged(text: str) -> bool:
    """Return whether `text` holds a hedge, an alternative, a contrast or a negation."""
    return bool(_UNDECIDED.search(text) or NEGATION.search(text))


def asserted(text: str, find: Callable[[str], set[Any]]) -> set[Any]:
    """Return what `find` finds in `text`, if it is stated plainly. Only other candidates may be denied: "B, not A"."""
    if HEDGE.search(text) or _UNDECIDED.search(text := REASON.sub("", text)):
        return set()
    said, denied = set[Any](), set[Any]()
    for clause in set(CLAUSE_END.split(text)):
        found, denies = find(clause), NEGATION.search(clause)
        if denies and not found:
            return set()
        (denied if denies else said).update(found)
    return set() if said & denied else said


def hedges_what_follows(lead: str, reach: int) -> bool:
    """Return whether the sentence before a marked answer hedges it, or denies it within `reach` characters."""
    sentence = re.split(r"[。\n]|[.!?]\s", lead.rstrip(": \n\\[$") + " ")[-1]
    clause = CLAUSE_END.split(sentence)[-1]
    return bool(HEDGE.search(sentence) or _SUPPOSED.search(clause, max(len(clause) - reach, 0)))


def retracts(rest: str, stated: str) -> bool:
    """Return whether the text after an answer withdraws it. That text may explain the answer, and deny others."""
    again = re.compile(rf"(?<!\w){re.escape(stated)}(?!\w)")
    return bool(HEDGE.search(rest)) or any(
        _RETRACTION.match(clause)
        or (NEGATION.search(clause) and again.search(clause))
        or ((other := _RESTATED.match(clause)) and other[1] not in stated)
        for clause in set(CLAUSE_END.split(REASON.sub("", rest)))
    )
