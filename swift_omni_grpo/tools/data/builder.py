"""Builds one named task from the columns of each row."""

import json
from collections.abc import Sequence

from swift_omni_grpo.rewards.labels import gold_yes_no
from swift_omni_grpo.tools.data import cells
from swift_omni_grpo.tools.data.choices import LETTER, choice_task, options_of
from swift_omni_grpo.tools.data.names import ANSWER_ROLES, MEDIA_ROLES, kind_of
from swift_omni_grpo.tools.data.roles import Roles, Values, cell
from swift_omni_grpo.tools.data.task import CHOICE, NUMBER, TASKS, Media, Task, answer_in, question_in, span_task

TEXTS = ("question", "caption", "transcript", "label")  # the roles that can say what to look for
GROUNDING = ("span", "box", "point")
_VERBS = {"transcription": "Transcribe", "translation": "Translate", "caption": "Describe"}


class TaskBuilder:
    """Builds the task `name` from columns with known roles. Without a name, each row's `problem_type` says which."""

    def __init__(self, roles: Roles, name: str | None) -> None:
        self.name, self.target = name, roles.first_of(TASKS[name or "choice"].roles)
        self.labels: Sequence[str] = ()  # which the prompt of a label task lists
        self._choose_columns(roles)

    def _choose_columns(self, roles: Roles) -> None:
        name, self.roles = self.name, roles
        self.question = roles.first_of(TEXTS if name in GROUNDING else ["question"])  # the role that says what is asked
        if name == "translation" and not roles.media and self.target != "transcript":
            self.question = roles.first_of(("transcript", "question"))
        self._has_window = bool(roles.first_of(("start", "end"))) and not (name == "span" and self.target)
        self._mark = cells.decimal_mark(roles.get(values, self.target) for values in roles.sample)
        used = [*MEDIA_ROLES, self.question, self.target, "recording"]
        used += {"choice": ["options"], None: ["options", "problem_type"], "span": ["duration"]}.get(name, [])
        used += ["start", "end" if "end" in roles else "duration", "fps"] if self._has_window else []
        self.used = {column: role for role in used for column in roles.columns.get(role, ())}
        self._media_columns = [(column, role) for column, role in self.used.items() if role in MEDIA_ROLES]

    def missing_role(self) -> str:
        """Return the role that the task needs and no column has, or an empty string."""
        if not self.target and not (self.name == "span" and self._has_window):
            return TASKS[self.name or "choice"].roles[0]
        if self.name in GROUNDING and not self.question:
            return "question, which says what to find"
        return "" if self.roles.media or self.question else "audio, image, video or question"

    def task(self, values: Values) -> Task:
        """Return what a row asks. Raise ValueError for a faulty row."""
        if not values.keys() <= self.roles.present.keys():  # a column may first appear in any row
            self._choose_columns(self.roles.adding(values))
        roles, (media, empty) = self.roles, self._media(values)
        text = roles.get(values, self.question)
        question = question_in("" if text is None else str(text)) if self.question else ""
        window = self._window(values) if self._has_window else None
        answer = roles.get(values, self.target) if self.target else [window]
        if answer is None or (answer == "" and self.name != "transcription"):
            raise ValueError(f"it has no {roles.column(self.target)}")
        if self.name in GROUNDING:
            task = self._grounding(question, answer, media, values)
        elif isinstance(answer, list | dict | bytes):
            raise ValueError(f"its {roles.column(self.target)} is {answer!r:.60}, and not one text")
        elif self.name == "choice" or (self.name is None and self._is_choice(values)):
            task = self._choice(question, answer_in(str(answer)), media, values)
        else:
            task = self._open_ended(question, answer, media, values)
        task.span, task.fps, task.empty = window if self.target else None, roles.get(values, "fps"), empty
        return task

    def _is_choice(self, values: Values) -> bool:
        has_options = "options" in self.roles and options_of(self.roles, values)
        return bool(has_options) or self.roles.get(values, "problem_type") == CHOICE

    def _choice(self, question: str, answer: str, media: Media, values: Values) -> Task:
        inline, way = "options" not in self.roles, self.target if self.target in ANSWER_ROLES else "answer_letter"
        if options := options_of(self.roles, values):
            return choice_task(question or "Which fits?", options, answer, way, media, inline)
        if inline and (letter := LETTER.fullmatch(answer)):  # the options are in the image or the audio
            return Task(question, letter[1].upper(), CHOICE, media)
        raise ValueError("it has no options")

    def _open_ended(self, question: str, given: object, media: Media, values: Values) -> Task:
        name, noun = self.name, next(iter(media), "text")
        if not (kind := TASKS[name].problem_type if name else str(self.roles.get(values, "problem_type") or "")):
            raise ValueError("it has no problem_type")
        if name in _VERBS:
            if name == "transcription" or (name == "translation" and noun in ("audio", "video")):
                noun = "text" if noun == "image" else "speech"
            return Task(question, str(given).strip(), kind, media, f"{_VERBS[name]} the {noun}.")
        answer = answer_in(str(given))
        if name == "label":
            question = question or f"Which label fits the {noun}?"
            question += f" The labels are: {', '.join(self.labels)}." if self.labels else ""
        elif name == "yes-no":
            if (verdict := gold_yes_no(answer)) is None:
                raise ValueError(f"its answer {answer!r:.60} is neither yes nor no")
            answer = "yes" if verdict else "no"
        elif kind in (NUMBER, "counting", "regression") and isinstance(given, str):
            answer = cells.number(answer, self._mark)
        return Task(question, answer, kind, media)

    def _grounding(self, text: str, answer: object, media: Media, values: Values) -> Task:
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

    def _media(self, values: Values) -> tuple[Media, list[str]]:
        """Return a row's media by their kind, and the media roles whose cells are all empty."""
        media: Media = {}
        empty = dict.fromkeys(role for _, role in self._media_columns)
        for column, role in self._media_columns:
            if not (item := cells.literal(cell(values, column))) and item != 0:
                continue
            if not (kind := kind_of(item) if role == "file" else role):
                raise ValueError(f"the ending of {item!r:.80} does not tell its kind. Say it: --columns {column}=audio")
            is_one = not isinstance(item, list) or (kind == "video" and kind_of(item) == "image")  # a list of frames
            media.setdefault(kind, []).extend([item] if is_one else item)
            empty.pop(role, None)
        if empty and not media and not self.question:
            raise ValueError("it names no file")
        return media, list(empty)

    def _window(self, values: Values) -> tuple[float, float | None] | None:
        """Return the start and the end that a row's columns give, in seconds."""
        last = "end" if "end" in self.roles else "duration"
        start, end = (cells.seconds(role, self.roles.get(values, role)) for role in ("start", last))
        if self.name == "span" and (start is None or end is None):
            raise ValueError(f"it has no {'start' if start is None else last}")
        if end is None:
            return None if start is None else (start, None)
        return cells.spans([start or 0, end + (start or 0) if last == "duration" else end])[0]
