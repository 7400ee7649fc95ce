"""`omni_choice`: one option of a multiple-choice question."""

import re

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.rewards.answers import final_answers
from swift_omni_grpo.rewards.registry import reward

_DECORATION = re.compile(r"\\(?:boxed|text(?:bf)?|math(?:rm|bf))|[*_`${}\"“”]")
_LETTER = r"(?<![A-Za-z0-9'’-])([A-Za-z])(?![A-Za-z0-9'’-])"  # noqa: RUF001
_ALONE = re.compile(r"\W*([A-Za-z])\W*")
_CUE = re.compile(r"(?:answer|option|choice|choose|答案|选项|选择|选)(?:\s{0,3}(?:is|would be|是|为|:)){0,2}", re.I)
_OPENING = re.compile(rf"[\s(\[【]*{_LETTER}")
_ENDS_LABEL = re.compile(r"[ \t]*(?:[.):\]】,、。;/!-]|\n|$)")
_ALTERNATIVE = re.compile(
    rf"[\s.)\]】]{{0,4}}(?:(?:,|/|、|&|or|and|maybe|或者|或|和|还是)\s{{0,2}}){{0,3}}[(\[【]?{_LETTER}", re.I
)
_LABEL = re.compile(r"(?<![A-Za-z0-9])([A-Z])[.)\]】]")
_LONGEST_ANSWER = 2000


def _is_label(text: str, match: re.Match[str]) -> bool:
    """'A dog' and 'I think' open with words, not with options."""
    letter = match.group(1)
    return bool(_ENDS_LABEL.match(text, match.end())) or (letter.isupper() and letter not in "AI")


def _letters_from(text: str, start: int) -> set[str]:
    """The option named at `start`, with any that are offered beside it."""
    match = _OPENING.match(text, start)
    if match is None:
        return set()
    other = _ALTERNATIVE.match(text, match.end())
    if other and _is_label(text, other):
        return {match.group(1).upper(), other.group(1).upper()}
    if _is_label(text, match) or (start > 0 and match.group(1) == "A"):
        return {match.group(1).upper()}
    return set()


def _letters(answer: str) -> set[str]:
    text = _DECORATION.sub("", answer[-_LONGEST_ANSWER:]).strip()
    if alone := _ALONE.fullmatch(text):
        return {alone.group(1).upper()}
    cued = {letter for cue in _CUE.finditer(text) for letter in _letters_from(text, cue.end())}
    return cued or _letters_from(text, 0) | set(_LABEL.findall(text))


def read_choice(text: str) -> str | None:
    """The one option that `text` commits to; None if it names none, or several."""
    letters = {letter for answer in set(final_answers(text)) for letter in _letters(answer)}
    return letters.pop() if len(letters) == 1 else None


def _plain(text: str) -> list[str]:
    return sorted({" ".join(re.findall(r"\w+", answer.casefold())) for answer in final_answers(text)})


@reward
def omni_choice(completion: str, solution: object) -> float:
    """1 if the completion commits to the solution's letter (or, where that has none, to its text), else 0."""
    if solution is None or not any(_plain(str(solution))):
        raise DataError(f"omni_choice cannot score against the solution {solution!r}. Give each row one, such as 'B'.")
    gold = read_choice(str(solution))
    if gold is None:
        return float(_plain(completion) == _plain(str(solution)))
    return float(read_choice(completion) == gold)
