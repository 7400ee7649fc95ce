"""Defines the tasks, and `Task`, which is what one row asks, whatever its source calls that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from swift_omni_grpo.tools.data.names import WAYS

CHOICE, LABEL, SPAN = "multiple choice", "label", "temporal grounding"
SPEECH, FREE, NUMBER, TRANSLATION, POINT = "ASR", "free-form", "numerical", "translation", "point"


class TaskType(NamedTuple):
    """What a value of --task stands for."""

    problem_type: str
    roles: tuple[str, ...]  # that can hold its solution, the likeliest first


TASKS = {
    "choice": TaskType(CHOICE, ("answer", *WAYS, "label")),
    "yes-no": TaskType("judge", ("answer", "answer_text", "label")),
    "number": TaskType(NUMBER, ("answer", "answer_text", "answer_number", "label")),
    "label": TaskType(LABEL, ("label", "answer", "answer_text")),
    "transcription": TaskType(SPEECH, ("transcript", "answer")),
    "translation": TaskType(TRANSLATION, ("translation", "answer", "transcript")),
    "caption": TaskType(FREE, ("caption", "transcript", "answer")),
    "span": TaskType(SPAN, ("span", "answer")),
    "box": TaskType("box", ("box", "box_xywh", "answer")),
    "point": TaskType(POINT, ("box", "box_xywh", "answer")),
    "free-text": TaskType(FREE, ("answer", "answer_text", "label", "caption", "transcript")),
}
REASON = "Reason inside <think> </think> tags, then give {} inside <answer> </answer> tags."
BRIEF = "Give {} inside <answer> </answer> tags."
_ANSWERS = {
    CHOICE: "only the letter of your option",
    LABEL: "only the label",
    SPAN: 'the start and the end in seconds, as "START to END",',
    "judge": "only yes or no",
    "box": "the box, as [x1, y1, x2, y2],",
    POINT: "a point on it, as [x, y],",
    NUMBER: "only the number",
    "regression": "only the number",
}
_MEDIA_TAG = re.compile(r"<(?:image|video|audio)>\s*")
_ANSWER_BLOCK = re.compile(r"<answer>(.*?)</answer>", re.I | re.S)
Media = dict[str, Any]  # for each kind, a path or an embedded file, or a list of them


@dataclass
class Task:
    """The question, the media and the solution of one row."""

    question: str  # with its options
    solution: str
    problem_type: str
    media: Media
    instruction: str = BRIEF  # in which {} stands for the form of the answer
    options: Sequence[str] = ()
    duration: float | None = None
    window: tuple[float, float] | None = None  # of the source video, which the file may have been cut from already
    span: tuple[float, float | None] | None = None  # of its audio or video, which is not cut yet

    def prompt(self, instruction: str | None) -> str:
        """Return the question, followed by the user's `instruction` or else by the task's own."""
        if instruction is None:
            instruction = self.instruction.format(_ANSWERS.get(self.problem_type.lower(), "only your answer"))
        return f"{self.question}\n{instruction}".strip("\n")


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


def span_task(event: str, spans: Iterable[tuple[float, float]], media: Media, duration: float | None) -> Task:
    """Return the task of finding the spans in which an event happens."""
    question = f'When does this happen in the {next(iter(media), "text")}: "{event}"'
    solution = ", ".join(f"{round(start, 3)} to {round(end, 3)}" for start, end in spans)
    return Task(question, solution, SPAN, media, duration=duration)
