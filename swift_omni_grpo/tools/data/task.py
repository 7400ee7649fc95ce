"""Defines `Task`, which is what a row asks, whatever its source calls that."""

import re
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, Literal

CHOICE, LABEL, SPAN = "multiple choice", "label", "temporal grounding"
SPEECH, FREE, NUMBER, TRANSLATION, POINT = "ASR", "free-form", "numerical", "translation", "point"
PROBLEM_TYPES = {
    "choice": CHOICE,
    "yes-no": "judge",
    "number": NUMBER,
    "label": LABEL,
    "transcription": SPEECH,
    "translation": TRANSLATION,
    "caption": FREE,
    "span": SPAN,
    "box": "box",
    "point": POINT,
    "free-text": FREE,
}

Kind = Literal["image", "video", "audio"]

_MEDIA_TAG = re.compile(r"<(?:image|video|audio)>\s*")
_ANSWER_BLOCK = re.compile(r"<answer>(.*?)</answer>", re.I | re.S)
_LABELLED = re.compile(r"\(?([A-Z])(?:[.)、]|:\s)\s*(.+)", re.S)
REASON = "Reason inside <think> </think> tags, then give {} inside <answer> </answer> tags."
BRIEF = "Give {} inside <answer> </answer> tags."
ANSWERS = {
    CHOICE: "only the letter of your option",
    LABEL: "only the label",
    SPAN: 'the start and the end in seconds, as "START to END",',
    "judge": "only yes or no",
    "box": "the box, as [x1, y1, x2, y2],",
    POINT: "a point on it, as [x, y],",
    NUMBER: "only the number",
    "regression": "only the number",
}


@dataclass(frozen=True)
class Task:
    """The question, the media and the solution of one row."""

    question: str
    instruction: str
    solution: str
    problem_type: str
    media: dict[Kind, Any]  # a path or an embedded file, or a list of them
    options: list[str] = field(default_factory=list)
    duration: float | None = None
    window: tuple[float, float] | None = None  # of the source video, which the file may have been cut from already
    span: tuple[float, float | None] | None = None  # of its audio or video, which is not cut yet
    lists_options: bool = True  # False if the question's own text lists them


def question_in(text: str) -> str:
    """Return a question without media tags: ms-swift needs exactly one per file, and the converter writes those."""
    if question := _MEDIA_TAG.sub("", text).strip():
        return question
    raise ValueError("its question is empty")


def answer_in(text: str) -> str:
    """Return the one answer in `text` as it is spelt. The rewards' own reader would also normalise it."""
    if "<" not in text and (answer := text.strip()):
        return answer
    final = text.rpartition("</think>")[2]
    answers = {answer.strip() for answer in _ANSWER_BLOCK.findall(final) or [final]}
    if len(answers) != 1 or answers == {""}:
        raise ValueError(f"no single answer can be read from {text[-60:]!r}")
    return answers.pop()


def lettered(options: list[str]) -> list[str]:
    """Return the options as "A.

    text". Existing labels count only if all options have one: "A. A. Milne" is a name, and "A:min" a chord.
    """
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"it has {len(options)} options, more than there are letters")
    matches = map(_LABELLED.fullmatch, options)
    bare = [match[2] for letter, match in zip(ascii_uppercase, matches, strict=False) if match and match[1] == letter]
    if len(bare) == sum(map(bool, options)):  # an empty option has no label
        options = [text and bare.pop(0) for text in options]
    return [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False)]


def choice_task(question: str, options: list[str], right: int, media: dict[Kind, Any]) -> Task:
    """Return the multiple-choice task whose solution is the option at index `right`.

    An option that is itself a letter, as a note's name is, moves to that letter: else "D" would name two.
    """
    texts = [(option[3:], index == right) for index, option in enumerate(lettered(options)) if option[3:].strip()]
    if not any(is_right for _, is_right in texts):
        raise ValueError("its right option is empty")
    for place, letter in enumerate(ascii_uppercase[: len(texts)] if any(len(text) <= 2 for text, _ in texts) else ""):
        if (
            at := next((at for at, (text, _) in enumerate(texts) if text.upper().rstrip(".") == letter), None)
        ) is not None:
            texts[place], texts[at] = texts[at], texts[place]
    shown = [f"{letter}. {text}" for letter, (text, _) in zip(ascii_uppercase, texts, strict=False)]
    solution = next(option[0] for option, (_, is_right) in zip(shown, texts, strict=True) if is_right)
    return Task(question_in(question), BRIEF.format(ANSWERS[CHOICE]), solution, CHOICE, media, shown)
