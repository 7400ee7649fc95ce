"""Drops the offers of help and the good wishes with which a chat model closes its answer."""

import re

from swift_omni_grpo.rewards.hedges import CONTRAST, HEDGE, NEGATION
from swift_omni_grpo.rewards.numerals import as_digits

_PLEASANTRY = re.compile(
    r"let me know|tell me|feel free|hesitate|reach out|just ask|\bhope\w* .{0,40}(?:help|useful|clar|clear|answers)"
    r"|(?:happy|glad|here) (?:to|i could)|you(?:'d| would)? (?:like|want|need)|want me to|anything else|else can i"
    r"|(?:other|more|further|any|additional|follow-up) (?:questions?|help|details?|assistance)|another question"
    r"|(?:shall|should) i (?:go on|continue)|[你您]还?[想需]"
    r"|(?:i can|can i|may i|shall i|should i) (?:\w+ )?(?:help|assist|explain|provide|elaborate|describe|show|walk)"
    r"|\bthank|makes? sense|(?:this|that) (?:help|answer your)|good luck|have an? \w+ day|you're welcome"
    r"|希望.{0,20}(?:帮|有用|解答|满意)|(?:其[他它]|别的|任何|更多|什么|有)的?(?:问题|疑问|需要)|随时|告诉我|欢迎|需要我"
    r"|[谢感]谢|祝[你您]|[以能]帮",
    re.I,
)
# From a clause that opens as a remark to the reader does, to the end of its sentence.
_REMARK = re.compile(
    r"(?:(?<=[.!?。\n])|[,;]| -)[ (*_]{0,4}(?:(?:if|should|shall|let|please|feel|hope\w*|i|would|do(?:es|n't)?|is|are"
    r"|can|may|want|need|any\w*|just|how|what|thanks?|happy|glad|good|have|you)\b|[如若希欢还请需你您我有谢感祝随是])"
    r"[^.!?。\n]{0,300}(?:[.!?。][)*_ \ufe0f\u2600-\u27bf\U0001f300-\U0001faff]{0,9}|$|(?=\n))",
    re.I,
)
_HARMLESS = re.compile(
    r"(?:don't|do not) hesitate|(?:anything|something) is(?: still)?(?: un| not |n't )clear|(?:might|may) have"
    r"|不(?:明白|清楚|懂)的|是否(?=还|需要)|[?吗]",
    re.I,
)
# A letter, a number, or the mask that stands for an option's text.
_OTHER_ANSWER = re.compile(
    r"(?<![A-Za-z'])(?:[A-HJ-Z]|[b-h])(?![A-Za-z])|\d|[\ue000-\uf8ff]|(?i:\b(?:yes|true)\b|answer is)"
)


def _kept(remark: re.Match[str]) -> str:
    text = _HARMLESS.sub(" ", remark[0])
    if not _PLEASANTRY.search(remark[0]) or _OTHER_ANSWER.search(as_digits(text)):
        return remark[0]
    return remark[0] if any(pattern.search(text) for pattern in (HEDGE, NEGATION, CONTRAST)) else " "


def without_pleasantries(answer: str) -> str:
    """Return the answer without its pleasantries. One that names another answer or hedges is kept."""
    return _REMARK.sub(_kept, answer).strip()
