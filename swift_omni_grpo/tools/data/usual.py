"""Poses one named task from the columns of each row."""

import json
from collections.abc import Sequence

from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.choices import LETTER, choice_task, options_of
from swift_omni_grpo.tools.data.names import MEDIA, WAYS
from swift_omni_grpo.tools.data.roles import Roles, Values, cell, kind_of
from swift_omni_grpo.tools.data.task import CHOICE, NUMBER, TASKS, Media, Task, answer_in, question_in, span_task

_TEXTS = ("question", "caption", "transcript", "label")  # that can say what to look for
_LOCATING = ("span", "box", "point")
_REQUESTS = {"transcription": "Transcribe the {}.", "translation": "Translate the {}.", "caption": "Describe the {}."}


class Usual:
    """Poses one task from columns with known roles. Without a `name`, each row's `problem_type` says which task."""

    def __init__(self, roles: Roles, name: str | None) -> None:
        """Choose the columns for the task `name`."""
        self.name, self.target = name, roles.first_of(TASKS[name or "choice"].roles)
        self.labels: Sequence[str] = ()  # which the prompt of a label task lists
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
            return f"a column with the role {TASKS[self.name or 'choice'].roles[0]}"
        if self.name in _LOCATING and not self._asks:
            return "a column with the role question, which says what to find"
        return "" if self._media_columns or self._asks else "a column with the role audio, image, video or question"

    @property
    def lacks_question(self) -> bool:
        """Whether nothing in the prompt would say what is asked."""
        needs_one = self.name in (None, "choice", "yes-no", "number", "free-text")
        return needs_one and not self._asks and "options" not in self.roles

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
        task.span = None if self.name == "span" else window
        return task

    def _is_choice(self, values: Values) -> bool:
        has_options = "options" in self.roles and options_of(self.roles, values)
        return bool(has_options) or self.roles.get(values, "problem_type") == CHOICE

    def _choice(self, question: str, answer: str, media: Media, values: Values) -> Task:
        inline, way = "options" not in self.roles, self.target if self.target in WAYS else "answer_letter"
        if options := options_of(self.roles, values):
            return choice_task(question or "Which fits?", options, answer, way, media, inline)
        if inline and (letter := LETTER.fullmatch(answer)):  # the options are in the image or the audio
            return Task(question, letter[1].upper(), CHOICE, media)
        raise ValueError("it has no options")

    def _open(self, question: str, answer: str, media: Media, values: Values) -> Task:
        name, noun = self.name, next(iter(media), "text")
        kind = TASKS[name].problem_type if name else str(self.roles.get(values, "problem_type") or "")
        if not kind:
            raise ValueError("it has no problem_type")
        if name in _REQUESTS:
            if name == "transcription":
                noun = "text" if noun == "image" else "speech"
            elif name == "translation" and noun in ("audio", "video"):
                noun = "speech"
            return Task(question, answer, kind, media, _REQUESTS[name].format(noun))
        answer = answer_in(answer)
        if name == "label":
            question = question or f"Which label fits the {noun}?"
            question += f" The labels are: {', '.join(self.labels)}." if self.labels else ""
        elif name == "yes-no":
            if (verdict := gold_yes_no(answer)) is None:
                raise ValueError(f"its answer {answer!r:.60} is neither yes nor no")
            answer = "yes" if verdict else "no"
        elif kind in (NUMBER, "counting", "regression") and isinstance(self.roles.get(values, self.target), str):
            answer = cells.number(answer, self._mark)
        return Task(question, answer, kind, media)

    def _located(self, text: str, answer: object, media: Media, values: Values) -> Task:
        answer = answer_in(answer) if isinstance(answer, str) else answer
        if self.name == "span":
            is_clips = self.target or "end" in self.roles  # else the duration is the span's own
            duration = cells.seconds("duration", self.roles.get(values, "duration")) if is_clips else None
            task = span_task(text, cells.spans(answer), media, duration)
        else:
            found = cells.boxes(answer, sized=self.target == "box_xywh")
            question = f'Where is this in the {next(iter(media), "text")}: "{text}"'
            task = Task(question, json.dumps(found if len(found) > 1 else found[0]), str(self.name), media)
        if text.endswith(("?", "\uff1f")):
            task.question = text
        return task

    def _media(self, values: Values) -> Media:
        media: Media = {}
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
