"""`omni_label` and `omni_yes_no`: one class out of several, or out of two."""

import re

from swift_omni_grpo.rewards.answers import OR, agreed, final_answers, is_denied, references, statements, undecorated
from swift_omni_grpo.rewards.options import Options, mentions, read_options, spelling
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.words import words

_LEAD_IN = re.compile(
    r"(?:(?:the )?(?:\w{1,12} )?(?:label|class|category|emotion|sentiment|language|genre|sound)(?: is\b:?|:)"
    r"|it is\b|it's\b|(?:标签|类别|情绪|情感|语言|声音)(?:[是为]:?|:))(?=.*\w)",
    re.I,
)
_CLAUSE_END = re.compile(rf"[^\w\s']|\n|\b(?:and|but|because|so)\b|也|但|和|{OR}", re.I)
_YES = "yes|yeah|yep|y|true|correct|是|是的|对|对的|正确|有|有的|没错|会|能"
_NO = "no|nope|n|false|incorrect|nottrue|notcorrect|否|不|不是|不是的|不对|错|错的|错误|不正确|没有|无|不会|不能"
_VERDICTS = dict.fromkeys(_YES.split("|"), True) | dict.fromkeys(_NO.split("|"), False)
_IN_A_SENTENCE = re.compile(
    r"\b(?:(yes|true)\b|(false\b|no\b(?= (?:it|there|they|he|she|i|the|this|that)\b|\W{0,3}$)))", re.I
)


def _label(statement: str, options: Options) -> tuple[str, ...]:
    text = undecorated(statement.replace("_", " "))
    if key := agreed(spelling(text, options) or mentions(text, options)[0]):
        return words(options[key])
    if lead_in := _LEAD_IN.match(text):
        text = text[lead_in.end() :]
    return words(text) or tuple(text.split())  # a label may be a symbol


def read_label(text: str, options: Options | None = None) -> tuple[str, ...] | None:
    """The words of the one label that `text` gives."""
    return agreed(_label(part, options or {}) for answer in final_answers(text) for part in statements(answer))


@reward
def omni_label(completion: str, solution: object, options: object = None) -> float:
    """1 if the completion gives the solution's label and no other, else 0."""
    known = {key: text.replace("_", " ") for key, text in read_options(options).items()}
    golds = references("omni_label", solution, lambda text: read_label(text, known), "'happy'")
    return float(read_label(completion, known) in golds)


def _verdict(answer: str) -> bool | None:
    if {"yes", "no"} <= set(words(answer)):
        return None
    text = undecorated("\n".join(statements(answer)))
    clauses = ("".join(words(clause)) for clause in _CLAUSE_END.split(text))
    verdicts = {_VERDICTS[clause] for clause in clauses if clause in _VERDICTS}
    verdicts |= {bool(match.group(1)) for match in _IN_A_SENTENCE.finditer(text) if not is_denied(text, match.start())}
    return agreed(verdicts)


def read_yes_no(text: str) -> bool | None:
    return agreed(map(_verdict, final_answers(text)))


def gold_yes_no(solution: str) -> bool | None:
    stored = {"1": True, "1.0": True, "0": False, "0.0": False}
    return stored.get("".join(final_answers(solution)), read_yes_no(solution))


@reward
def omni_yes_no(completion: str, solution: object) -> float:
    """1 if the completion says yes or no as the solution does, else 0. To say both is to say neither."""
    golds = references("omni_yes_no", solution, gold_yes_no, "'yes'")
    return float(read_yes_no(completion) in golds)
