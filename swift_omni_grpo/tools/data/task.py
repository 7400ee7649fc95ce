"""Defines the tasks, and `Task`, which is what one row asks, whatever its source calls that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from swift_omni_grpo.rewards.answers import answer_blocks
from swift_omni_grpo.tools.data.names import ANSWER_ROLES

CHOICE, LABEL, SPAN = "multiple choice", "label", "temporal grounding"
SPEECH, FREE, NUMBER, TRANSLATION, POINT = "ASR", "free-form", "numerical", "translation", "point"


class TaskType(NamedTuple):
    """What a value of --task stands for."""

    problem_type: str
    roles: tuple[str, ...]  # that can hold its solution, the likeliest first
    answer: str = "only your answer"  # what its prompt asks for


TASKS = {
    "choice": TaskType(CHOICE, ("answer", *ANSWER_ROLES, "label"), "only the letter of your option"),
    "yes-no": TaskType("judge", ("answer", "answer_text", "label"), "only yes or no"),
    "number": TaskType(NUMBER, ("answer", "answer_text", "answer_number", "label"), "only the number"),
    "label": TaskType(LABEL, ("label", "answer", "answer_text"), "only the label"),
    "transcription": TaskType(SPEECH, ("transcript", "answer")),
    "translation": TaskType(TRANSLATION, ("translation", "answer", "transcript")),
    "caption": TaskType(FREE, ("caption", "transcript", "answer")),
    "span": TaskType(SPAN, ("span", "answer"), 'the start and the end in seconds, as "START to END",'),
    "box": TaskType("box", ("box", "box_xywh", "answer"), "the box, as [x1, y1, x2, y2],"),
    "point": TaskType(POINT, ("box", "box_xywh", "answer"), "a point on it, as [x, y],"),
    "free-text": TaskType(FREE, ("answer", "answer_text", "label", "caption", "transcript")),
}
REASON = "Reason inside <think> </think> tags, then give {} inside <answer> </answer> tags."
BRIEF = "Give {} inside <answer> </answer> tags."
_ANSWERS = {task.problem_type: task.answer for task in TASKS.values()} | {"regression": TASKS["number"].answer}
_MEDIA_TAG = re.compile(r"<(?:image|video|audio)>\s*")
Media = dict[str, list[Any]]  # for each kind, its paths or embedded files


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
    fps: object = None  # the cell that gives the rate of a folder of frames
    empty: Sequence[str] = ()  # the media roles that have columns, but nothing in this row

    def prompt(self, instruction: str | None) -> str:
        """Return a tag for each file, the question, and the user's `instruction` or else the task's own."""
        if instruction is None:
            instruction = self.instruction.format(_ANSWERS.get(self.problem_type.lower(), "only your answer"))
        tags = "".join([f"<{kind}>" * len(items) for kind, items in self.media.items()])
        return tags + f"{self.question}\n{instruction}".strip("\n")


def question_in(text: str) -> str:
    """Return a question without media tags: ms-swift needs exactly one per file, and the converter writes those."""
    if question := _MEDIA_TAG.sub("", text).strip():
        return question
    raise ValueError("its question is empty")


def answer_in(text: str) -> str:
    """Return the one answer in `text` as it is spelt, without its tags and reasoning."""
    answers = answer_blocks(text) if "<" in text else [text.strip()]
    if len(answers) != 1 or not answers[0]:
        raise ValueError(f"no single answer can be read from {text[-60:]!r}")
    return answers[0]


def span_task(event: str, spans: Iterable[tuple[float, float]], media: Media, duration: float | None) -> Task:
    """Return the task of finding the spans in which an event happens."""
    question = f'When does this happen in the {next(iter(media), "text")}: "{event}"'
    solution = ", ".join(f"{round(start, 3)} to {round(end, 3)}" for start, end in spans)
    return Task(question, solution, SPAN, media, duration=duration)
