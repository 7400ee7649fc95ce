"""`omni_choice` and `omni_multi_choice`: one option of a question, or a set of them."""

import re

from swift_omni_grpo.rewards.answers import (
    OR,
    VERB,
    agreed,
    boxes,
    final_answers,
    is_denied,
    is_hedged,
    listed,
    references,
    statements,
    undecorated,
)
from swift_omni_grpo.rewards.labels import read_label
from swift_omni_grpo.rewards.options import MASK, Options, mentions, read_options, spelling
from swift_omni_grpo.rewards.registry import reward
from swift_omni_grpo.rewards.words import UNSPACED, words

_LETTER = r"(?<![A-Za-zÀ-ɏ0-9'-])([A-Za-z])(?![A-Za-zÀ-ɏ0-9'-])"
_ALONE = re.compile(r"\W*([A-Za-z])(?![#♯♭+])\W*")
_LABELLED = re.compile(r"[(\[【]?([A-Za-z])[.):\]】、]\s*(.+)", re.S)
_NOUN = r"(?:\s{0,3}(?:option|choice|选项))?"
# The firmer cue first. Either beats a mere mention: "Option A is tempting, but the answer is B" names B.
_CUES = [
    re.compile(rf"(?:answer|答案){VERB}{_NOUN}", re.I),
    re.compile(rf"(?:choose|select|pick|选择|选(?!项)|(?:option|choice|选项)(?= ?(?:is|[:是为]))){VERB}{_NOUN}", re.I),
]
_MENTION = re.compile(
    r"(?i:option|choice|选项)|[,.。\n](?=\s{0,3}[A-Z]$)"
    rf"|(?:\bis|\bbe|'s|是|为)(?=\s{{0,3}}[A-Z](?:$|[。,]|选项|\s(?:because|since|{OR})))"
)
_QUOTE = re.compile(r"(?<![A-Za-z])'|'(?![A-Za-z])")
_OPENING = re.compile(rf"[\s(\[【]*{_LETTER}")
_ENDS_LABEL = re.compile(
    rf"[ \t]*(?:[.):\]】,、。;/!&\n{MASK}选项是和与或正对更最-]|(?:and|or|is (?:correct|right))\b|$)"
)
_ALTERNATIVE = re.compile(
    rf"[\s.)\]】{MASK}]{{0,6}}(?:(?:[,/、&(]|and|but(?= maybe)|和|{OR}|option|选项)\s{{0,2}}){{0,4}}[(\[【]?{_LETTER}",
    re.I,
)
_LABEL = re.compile(r"(?<![A-Za-z0-9])([A-Z])[.)\]】]")
_REJECTED = re.compile(
    rf"[\s.)\]】{MASK}]{{0,5}}(?:is (?:wrong|incorrect|not\b)|isn't|(?:选项)?(?:是?错|不对|不正确))", re.I
)
_OPENS_LIKE_A_LETTER = re.compile(rf"[A-Z](?: (?!is\b)[a-z]|[#♯♭+]|(?!选项)[{UNSPACED}])")  # C major, C#, T恤
_RUN = re.compile(r"(?<![A-Za-z0-9])[A-J]{2,10}(?![A-Za-z0-9])")
_LETTERED = re.compile(r"\W*(?:[A-J]+|[A-Za-z])(?:$|[^\w -]|和| (?:and|[A-Z])\b)")
_SEPARATOR = re.compile(r"[,;、/&\n]|\band\b", re.I)


def _is_label(text: str, match: re.Match[str]) -> bool:
    """'A dog' and 'I think' open with words, not with options."""
    letter = match.group(1)
    return bool(_ENDS_LABEL.match(text, match.end())) or (letter.isupper() and letter not in "AI")


def _is_rejected(text: str, match: re.Match[str]) -> bool:
    return is_denied(text, match.start(1)) or bool(_REJECTED.match(text, match.end(1)))


def _letters_from(text: str, start: int) -> set[str]:
    """The option named at `start`, with any that are offered beside it."""
    match = _OPENING.match(text, start)
    if match is None or _is_rejected(text, match):
        return set()
    other = _ALTERNATIVE.match(text, match.end())
    if other and _is_label(text, other) and not _is_rejected(text, other):
        return {match.group(1).upper(), other.group(1).upper()}
    if _is_label(text, match) or (start > 0 and match.group(1) == "A"):
        return {match.group(1).upper()}
    return set()


def _letters(text: str) -> set[str]:
    for cue in _CUES:
        if cued := {letter for match in cue.finditer(text) for letter in _letters_from(text, match.end())}:
            return cued
    starts = [0, *(match.end() for match in _MENTION.finditer(text))]
    labels = {match.group(1) for match in _LABEL.finditer(text) if not _is_rejected(text, match)}
    return labels.union(*(_letters_from(text, start) for start in starts))


def _chosen(answer: str, options: Options) -> set[str]:
    text = _QUOTE.sub("", undecorated(answer))
    if alone := _ALONE.fullmatch(text):
        letter = alone.group(1).upper()
        return {letter} if letter in options else spelling(text, options) or {letter}
    if spelt := spelling(text, options):
        return spelt
    if (labelled := _LABELLED.fullmatch(text)) and (spelt := spelling(labelled.group(2), options)):
        letter = labelled.group(1).upper()
        return {letter} if letter in spelt else spelt | {letter}  # one option's letter with another's text is a hedge
    return _letters(mentions(text, options)[1]) or mentions("\n".join(statements(text)), options)[0]


def read_choice(text: str, options: Options | None = None) -> str | None:
    """The one option that `text` commits to; None if it names none, or several."""
    parts = [part for answer in final_answers(text) for part in boxes(answer) or [answer]]
    return agreed(letter for part in parts for letter in _chosen(part, options or {}))


@reward
def omni_choice(completion: str, solution: object, options: object = None, messages: object = None) -> float:
    """1 if the completion commits to the solution's option (or, where that is none, to its text), else 0."""
    known = read_options(options, messages)

    def read_gold(text: str) -> object:
        is_text = not known and _OPENS_LIKE_A_LETTER.match("".join(final_answers(text)))
        return (None if is_text else read_choice(text, known)) or read_label(text)

    golds = references("omni_choice", solution, read_gold, "'B'")
    return float(read_choice(completion, known) in golds or read_label(completion) in golds)


def _all_chosen(statement: str, options: Options) -> set[str]:
    text = undecorated(statement)
    if not _ALONE.fullmatch(text) and (spelt := spelling(text, options)):
        return spelt
    named, text = mentions(text, options)
    if is_hedged(text):
        return set()
    text = _RUN.sub(lambda run: ",".join(run.group()), _QUOTE.sub("", text))
    if all(len(word) == 1 for word in words(text)):
        text = re.sub(r"(?<=[A-Za-z])\s+", ",", text)
    matches = re.finditer(_LETTER, text)
    return {m.group(1).upper() for m in matches if _is_label(text, m) and not _is_rejected(text, m)} or named


def _items(statement: str) -> set[str]:
    if is_hedged(statement):
        return set()
    return {" ".join(words(item)) for item in _SEPARATOR.split(undecorated(statement))} - {""}


@reward
def omni_multi_choice(completion: str, solution: object, options: object = None, messages: object = None) -> float:
    """F1 between the set of options in the completion and in the solution; of labels, where that names no option."""
    known = read_options(options, messages)

    def read(text: str, lettered: bool) -> frozenset[str] | None:
        parts = [", ".join(boxes(answer)) or answer for answer in final_answers(text)]
        stated = [statement for part in parts for statement in statements(part)]
        return agreed(frozenset(_all_chosen(part, known) if lettered else _items(part)) for part in stated)

    items = [str(item) for item in listed(solution)]
    # Without options, "vitamin C" is a label: a lettered solution opens with its letters.
    opens_lettered = all(_LETTERED.match(" ".join(statements("".join(final_answers(item))))) for item in items)
    lettered = bool(known or opens_lettered) and all(read(item, True) for item in items)
    gold = frozenset().union(*references("omni_multi_choice", solution, lambda text: read(text, lettered), "'A,C'"))
    chosen = read(completion, lettered) or frozenset()
    return 2 * len(chosen & gold) / (len(chosen) + len(gold))
