"""Poses one named task from the columns of each row."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.choices import LETTER, options_of, positions
from swift_omni_grpo.tools.data.names import MEDIA, TASKS
from swift_omni_grpo.tools.data.roles import Roles, Values, cell, kind_of
from swift_omni_grpo.tools.data.task import (
    ANSWERS,
    BRIEF,
    CHOICE,
    NUMBER,
    PROBLEM_TYPES,
    Task,
    answer_in,
    choice_task,
    question_in,
)

_TEXTS = ("question", "caption", "transcript", "label")  # that can say what to look for
_LOCATING = ("span", "box", "point")
_REQUESTS = {
    "transcription": "Transcribe the speech.",
    "translation": "Translate the {}.",
    "caption": "Describe the {}.",
}


class Usual:
    """Poses one task from columns with known roles. Without a `name`, each row's `problem_type` says which task."""

    def __init__(self, roles: Roles, name: str | None, labels: Sequence[str] = ()) -> None:
        """Choose the columns for the task `name`. `labels` are listed in the prompt of a label task."""
        self.name, self._labels = name, labels
        self.target = roles.first_of(TASKS[name or "choice"])
        self._take(roles)

    def _take(self, roles: Roles) -> None:
        name, self.roles = self.name, roles
        asks: Sequence[str] = _TEXTS if name in _LOCATING else _TEXTS[:1]
        if name == "translation" and not roles.has_media and self.target != "transcript":
            asks = ("transcript", "question")
        self._asks = roles.first_of(asks)
        self._has_window = bool(roles.columns.keys() & {"start", "end"}) and not (name == "span" and self.target)
        self._media_columns = [(role, column) for role in (*MEDIA, "file") for column in roles.columns.get(role, ())]
        self._mark = cells.decimal_mark(roles.get(values, self.target) for values in roles.sample)
        used = [*MEDIA, "file", self._asks, self.target, "recording"]
        used += {"choice": ["options"], None: ["options", "problem_type"], "span": ["duration"]}.get(name, [])
        if self._has_window:
            used += ["start", "end" if "end" in roles else "duration", "fps"]
        self.used = {column: role for role in used for column in roles.columns.get(role, ())}

    @property
    def lacks(self) -> str:
        """What the task needs and no column holds, or an empty string."""
        if not self.target and not (self.name == "span" and self._has_window):
            return f"a column with the role {TASKS[self.name or 'choice'][0].partition('_')[0]}"
        if self.name in _LOCATING and not self._asks:
            return "a column with the role question, which says what to find"
        return "" if self._media_columns or self._asks else "a column with the role audio, image, video or question"

    @property
    def lacks_question(self) -> bool:
        """Whether nothing in the prompt would say what is asked."""
        return self.name in (None, "choice", "yes-no", "number", "free-text") and not (
            self._asks or "options" in self.roles
        )

    def task(self, values: Values) -> Task:
        """Return what a row asks. Raise ValueError for a faulty row."""
        if not values.keys() <= self.roles.present.keys():  # a column may first appear in any row
            self._take(self.roles.adding(values))
        roles, media = self.roles, self._media(values)
        question = ""
        if self._asks:
            text = roles.get(values, self._asks)
            question = question_in("" if text is None else str(text))
        window = self._window(values) if self._has_window else None
        answer = [window] if self.name == "span" and not self.target else roles.get(values, self.target)
        if answer is None or (answer == "" and self.name != "transcription"):
            raise ValueError(f"it has no {roles.column(self.target)}")
        if self.name in _LOCATING:
            task = self._located(question, answer, media, values)
        elif isinstance(answer, list | dict | bytes):
            raise ValueError(f"its {roles.column(self.target)} is {answer!r:.60}, and not one text")
        elif self.name == "choice" or (self.name is None and self._is_choice(values)):
            task = self._choice(question, answer_in(str(answer)), media, values)
        else:
            task = self._open(question, str(answer).strip(), media, values)
        return replace(task, span=window) if window and self.name != "span" else task

    def _is_choice(self, values: Values) -> bool:
        has_options = "options" in self.roles and options_of(self.roles, values)
        return bool(has_options) or self.roles.get(values, "problem_type") == CHOICE

    def _choice(self, question: str, answer: str, media: dict[Any, Any], values: Values) -> Task:
        instruction, is_listed = BRIEF.format(ANSWERS[CHOICE]), "options" in self.roles
        if not (options := options_of(self.roles, values)):
            if is_listed or not (letter := LETTER.fullmatch(answer)):
                raise ValueError("it has no options")
            return Task(question, instruction, letter[1].upper(), CHOICE, media)  # they are in the image or the audio
        way = self.target if self.target.startswith("answer_") else "answer_letter"
        if (right := positions(answer, options).get(way)) is None:
            part = way.removeprefix("answer_")
            raise ValueError(f"the answer {answer!r:.60} is not the {part} of one of its {len(options)} options")
        if is_listed:
            return choice_task(question or "Which fits?", options, right, media)
        return Task(question, instruction, options[right][0], CHOICE, media, options, lists_options=False)

    def _open(self, question: str, answer: str, media: dict[Any, Any], values: Values) -> Task:
        name, noun = self.name, next(iter(media), "text")
        kind = PROBLEM_TYPES[name] if name else self.roles.get(values, "problem_type")
        if not kind:
            raise ValueError("it has no problem_type")
        if name in _REQUESTS:
            request = _REQUESTS[name].format("speech" if name == "translation" and noun in ("audio", "video") else noun)
            is_written = name == "transcription" and noun == "image"
            return Task(question, "Transcribe the text." if is_written else request, answer, kind, media)
        answer = answer_in(answer)
        if name == "label":
            question = question or f"Which label fits the {noun}?"
            question += f" The labels are: {', '.join(self._labels)}." if self._labels else ""
        elif name == "yes-no":
            if (verdict := gold_yes_no(answer)) is None:
                raise ValueError(f"its answer {answer!r:.60} is neither yes nor no")
            answer = "yes" if verdict else "no"
        elif kind in (NUMBER, "counting", "regression") and isinstance(self.roles.get(values, self.target), str):
            answer = cells.number(answer, self._mark)
        return Task(question, BRIEF.format(ANSWERS.get(kind, "only your answer")), answer, kind, media)

    def _located(self, text: str, answer: object, media: dict[Any, Any], values: Values) -> Task:
        kind, noun, duration = PROBLEM_TYPES[str(self.name)], next(iter(media), "text"), None
        answer = answer_in(answer) if isinstance(answer, str) else answer
        if self.name == "span":
            solution = ", ".join(f"{round(start, 3)} to {round(end, 3)}" for start, end in cells.spans(answer))
            asked = f'When does this happen in the {noun}: "{text}"'
            if self.target or "end" in self.roles:  # else it is the span's own length
                duration = cells.seconds("duration", self.roles.get(values, "duration"))
        else:
            found = cells.boxes(answer, sized=self.target == "box_xywh")
            solution, asked = (
                json.dumps(found if len(found) > 1 else found[0]),
                f'Where is this in the {noun}: "{text}"',
            )
        question = text if text.endswith(("?", "\uff1f")) else asked
        return Task(question, BRIEF.format(ANSWERS[kind]), solution, kind, media, duration=duration)

    def _media(self, values: Values) -> dict[Any, Any]:
        media: dict[Any, Any] = {}
        for role, column in self._media_columns:
            if not (item := cells.literal(cell(values, column))) and item != 0:
                continue
            if not (kind := kind_of(item) if role == "file" else role):
                raise ValueError(f"the ending of {item!r:.80} does not tell its kind. Say it: --columns {column}=audio")
            is_one = not isinstance(item, list) or (kind == "video" and kind_of(item) == "image")  # a list of frames
            media.setdefault(kind, []).extend([item] if is_one else item)
        if self._media_columns and not media and not self._asks:
            raise ValueError("it names no file")
        return media

    def _window(self, values: Values) -> tuple[float, float | None] | None:
        last = "end" if "end" in self.roles else "duration"
        start, end = (cells.seconds(role, self.roles.get(values, role)) for role in ("start", last))
        if start is None and end is None:
            return None
        if self.name == "span" and (start is None or end is None):
            raise ValueError(f"it has no {'start' if start is None else last}")
        start = start or 0.0
        end = start + end if end is not None and last == "duration" else end
        if end is not None and end <= start:
            raise ValueError(f"its span must end after it starts, and is {start:g} to {end:g} s")
        return start, end
