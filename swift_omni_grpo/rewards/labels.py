"""`omni_label` and `omni_yes_no`: score the choice of one class out of several, or out of two."""

import re

from swift_omni_grpo.rewards.answers import NO_ANSWER, agreed, final_answers, references, statements, undecorated
from swift_omni_grpo.rewards.hedges import CLAUSE_END, CONTRAST, HEDGE, is_hedged, retracts
from swift_omni_grpo.rewards.options import read_options
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.spelling import tokens

_LEAD_IN = re.compile(
    r"^(?:(?:the )?(?:\w{1,12} )?(?:label|class|category|emotion|sentiment|language|genre|sound)(?: is\b:?|:)"
    r"|it is\b|it's\b|(?:标签|类别|情绪|情感|语言|声音)(?:[是为]:?|:))(?=.*\w)",
    re.I,
)
_YES = "yes|yeah|yep|y|true|correct|是的?|对的?|正确|有的?|没错|会|能"
_NO = "no|nope|n|false|incorrect|not true|not correct|否|不|不是的?|不对|错[的误]?|不正确|没有|无|不会|不能"
_VERDICT = re.compile(
    rf"[\s(\[【「'-]*(?P<lead>.{{0,80}}?(?:\bis|'s|\bsay|\bso|\bthink) )??(?:(?P<yes>{_YES})|{_NO})"
    r"(?P<rest>(?:[.!:)\]】」']\W|[.!:)\]】」']?\s*$| [(-]| (?:it|there|they|he|she|i|the|this|that)\b).*)",
    re.I,
)
_ASIDE = re.compile(
    rf"(?:(?<=[,;.。!\n])|(?<=\bno)|(?<=\byes))[ -]{{0,4}}(?:{CONTRAST.pattern}),?(?P<clause>[^,;.。!\n]{{0,200}})",
    re.I,
)
_ONLY_A_VERDICT = re.compile(
    rf"\W*(?:(?:it|there|they|he|she|i|this|that)(?:'s)?"
    rf"(?: (?:really|still|is|are|was|were|do|does|did|has|have|can|will|one|so))*|(?:也|这)?(?:{_YES}|{_NO}))\W*",
    re.I,
)


def _label(statement: str) -> tuple[str, ...]:
    text = _LEAD_IN.sub("", undecorated(statement))
    return (tokens(text) or tuple(text.split())) + ("?",) * text.endswith("?")  # a label may be punctuation


def read_label(text: str) -> tuple[str, ...] | None:
    """Return the words of the one label that `text` gives, or None."""
    return agreed(_label(part.replace("_", " ")) for answer in final_answers(text) for part in statements(answer))


@reward
def omni_label(completion: str, solution: object, options: object = None) -> float:
    """Return 1 if the completion gives the solution's label and no other, else 0."""
    known = read_options(options)
    golds = references("omni_label", solution, lambda text: known.only(text) or read_label(text), "'happy'")
    said = known.only(completion) or (any(isinstance(gold, tuple) for gold in golds) and read_label(completion))
    return float(said in golds) if said else NO_ANSWER


def _aside(contrast: re.Match[str]) -> str:
    """Drop the "but" before a new fact, as in "No, but there is a cat". That of "No, but there is" stays."""
    clause = contrast["clause"]
    contradicts = not clause.strip() or is_hedged(clause) or _ONLY_A_VERDICT.fullmatch(clause)
    return contrast[0] if contradicts else f", {clause.strip()}"


def _verdict(answer: str) -> bool | None:
    """Return the yes or no that an answer commits to, or None."""
    text, said = undecorated("\n".join(statements(_ASIDE.sub(_aside, answer)))), set(tokens(answer))
    if {"yes", "no"} <= said or {"true", "false"} <= set(tokens(text)) or HEDGE.search(text):
        return None
    clauses = CLAUSE_END.split(text)
    found = [match for match in map(_VERDICT.fullmatch, clauses) if match and not is_hedged(match["lead"] or "")]
    verdict = agreed(bool(match["yes"]) for match in found)
    rest = "\n".join([clause for clause in clauses if not _VERDICT.fullmatch(clause)] + [m["rest"] for m in found])
    rest = rest if verdict else re.sub(r"(?i)\bnot?\b|n't|[不没无]", "", rest)  # "No, it is not" takes nothing back
    return None if retracts(rest, "yes") else verdict


def gold_yes_no(solution: str) -> bool | None:
    """Return a solution's yes or no as a bool, or None if it is neither. 1 and 0 count too."""
    stored = {"1": True, "1.0": True, "0": False, "0.0": False}
    return agreed(stored.get(answer, _verdict(answer)) for answer in final_answers(solution))


@reward
def omni_yes_no(completion: str, solution: object) -> float:
    """Return 1 if the completion says yes or no as the solution does, else 0. Saying both counts as no answer."""
    golds = references("omni_yes_no", solution, gold_yes_no, "'yes'")
    said = agreed(map(_verdict, final_answers(completion)))
    return NO_ANSWER if said is None else float(said in golds)
