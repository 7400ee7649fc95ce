"""Reads a task from columns with usual names. What a set's first rows show holds for all its rows."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

from swift_omni_grpo.errors import DataError
from swift_omni_grpo.tools.data.names import KINDS, ROLES
from swift_omni_grpo.tools.data.task import (
    ANSWERS,
    BRIEF,
    CHOICE,
    FREE,
    LABEL,
    SPEECH,
    Kind,
    Task,
    answer_in,
    choice_task,
    lettered,
    question_in,
)

Values = dict[str, Any]  # by plain names
_MEDIA: tuple[Kind, ...] = ("image", "video", "audio")
_WAYS = ("answer_text", "answer_letter", "answer_index", "answer_number")  # to name the right option
_TARGETS = ("transcript", "label", "caption")
_ONE_OPTION = re.compile(r"(?:(?:option|choice)_?)?([a-h])|(?:option|choice)_?(\d)")
_NOUNS = {"image": "picture", "video": "video", "audio": "sound"}


class Usual:
    """Which column has which role. `chosen` are the roles that the user has given, and `kinds` the declared media."""

    def __init__(self, sample: Sequence[Values], chosen: Collection[str], kinds: dict[str, str]) -> None:
        present = dict.fromkeys(name for values in sample for name in values)
        found = {role: name for role, names in ROLES.items() if (name := next(filter(present.__contains__, names), ""))}
        for column, kind in kinds.items():
            found.setdefault(kind, column)
        self._options = sorted(filter(_ONE_OPTION.fullmatch, present)) if "options" not in found else []
        if not ("question" in found and len(self._options) > 1):
            self._options = []
        answers = ("answer", *_WAYS, "label") if "question" in found else (*_TARGETS, "answer")
        self._target = next(
            (role for role in sorted(answers, key=lambda role: role not in chosen) if role in found), ""
        )
        unused = {"answer", *_WAYS, *_TARGETS} - {self._target}
        unused |= {"file"} if found.keys() & _MEDIA else set()
        unused |= set() if "start" in found and "end" not in found else {"duration"}
        self.columns = {role: name for role, name in found.items() if role not in unused}
        # Beside a question, a `path` may be no media at all.
        self.has_files = any(_kind_of(values.get(self.columns.get("file", ""))) for values in sample)
        if "question" in found and not (self.has_files or "file" in chosen):
            self.columns.pop("file", None)
        self.has_media = bool(self.columns.keys() & {*_MEDIA, "file"})
        self.is_complete = bool(self._target and (self.has_media or "question" in found))
        self.labels: list[str] = []  # for the prompt, where it asks for one
        self._sample, self._way = sample, self._target

    @property
    def used(self) -> set[str]:
        return {name for role, name in self.columns.items() if role != "id"} | set(self._options)

    @property
    def asks_for_label(self) -> bool:
        return self._target == "label" and not self._has_options

    @property
    def _has_options(self) -> bool:
        return bool(self._options or "options" in self.columns)

    def settle(self, source: str, instruction: str | None) -> None:
        """Raises DataError where the rows can be read in two ways."""
        if self._target == "answer" and "question" not in self.columns and not instruction:
            raise DataError(
                f"{source} has answers, but no question. Give one with --instruction, or say what the answers are, as "
                f"in --columns {self.columns['answer']}=transcript."
            )
        answers = [str(self._get(values, self._target)).strip().lower() for values in self._sample]
        is_number = all(re.fullmatch(r"-?[\d,]*\.?\d+", answer) for answer in answers)
        self._kind = "numerical" if is_number else "judge" if set(answers) <= {"yes", "no"} else FREE
        if not self._has_options or self._target in _WAYS:
            return
        readings = {way: [self._try(values, way) for values in self._sample] for way in _WAYS}
        best = min(found.count(None) for found in readings.values())
        self._way, *rivals = (way for way, found in readings.items() if found.count(None) == best)
        if rival := next((way for way in rivals if readings[way] != readings[self._way]), None):
            column = self.columns[self._target]
            raise DataError(
                f"In {source}, {column} may name the right option in two ways. Choose with --columns "
                f"{column}={self._way} or {column}={rival}: answer_index counts from 0, and answer_number from 1."
            )

    def task(self, values: Values) -> Task:
        media, answer = self._media(values), self._get(values, self._target)
        if answer is None or (answer == "" and self._target != "transcript"):
            raise ValueError(f"it has no {self.columns[self._target]}")
        question = self._get(values, "question")
        if "question" in self.columns:
            question = question_in("" if question is None else str(question))
        if options := self._options_of(values):
            task = choice_task(question or "Which fits?", options, self._right(values, self._way), media)
        elif self._has_options and self._get(values, "problem_type") in (None, "", CHOICE):
            raise ValueError("it has no options")
        elif isinstance(answer, list | dict):
            raise ValueError(f"its {self.columns[self._target]} is {answer!r:.60}, and not one text")
        else:
            task = self._open_task(question, str(answer).strip(), media, self._get(values, "problem_type"))
        return replace(task, span=self._span(values))

    def _open_task(self, question: str | None, answer: str, media: dict[Kind, Any], kind: str | None) -> Task:
        noun = _NOUNS[next(iter(media))] if media else ""
        if self._target == "label":
            among = f" The labels are: {', '.join(self.labels)}." if self.labels else ""
            return Task(
                (question or f"Which label fits the {noun}?") + among,
                BRIEF.format(ANSWERS[LABEL]),
                answer,
                LABEL,
                media,
            )
        is_text = self.columns.get("transcript") in ("text", "txt")  # beside a picture or a video, that describes it
        if self._target == "transcript" and ("audio" in media or ("video" in media and not is_text)):
            return Task("", "Transcribe the speech.", answer, SPEECH, media)
        if not answer:
            raise ValueError(f"it has no {self.columns[self._target]}")
        if self._target in _TARGETS:
            return Task("", f"Describe the {noun}.", answer, FREE, media)
        kind = kind or self._kind
        return Task(question or "", BRIEF.format(ANSWERS.get(kind, "only your answer")), answer_in(answer), kind, media)

    def _get(self, values: Values, role: str) -> Any:
        value = values.get(self.columns.get(role, ""))
        return None if isinstance(value, float) and math.isnan(value) else value

    def _media(self, values: Values) -> dict[Kind, Any]:
        media: dict[Any, Any] = {kind: item for kind in _MEDIA if (item := self._get(values, kind))}
        if file := self._get(values, "file"):
            if not (kind := _kind_of(file)):
                column = self.columns["file"]
                raise ValueError(f"the ending of {file!r:.80} does not tell its kind. Say it: --columns {column}=audio")
            media[kind] = file
        if self.has_media and not media and "question" not in self.columns:
            raise ValueError("it names no file")
        return media

    def _options_of(self, values: Values) -> list[str]:
        options = [values.get(name) for name in self._options] or self._get(values, "options") or []
        if isinstance(options, dict):  # by letter, or as ARC has them
            options = options.get("text") or [options[key] for key in sorted(options)]
        if not isinstance(options, list | tuple):
            raise ValueError(
                f'its options are {options!r:.60}. Write a list, as ["a bell", "a phone"], or columns A, B and so on'
            )
        texts = ["" if option is None else str(option).strip() for option in options]
        while texts and not texts[-1]:
            texts.pop()
        return texts

    def _try(self, values: Values, way: str) -> str | None:
        try:
            return self._options_of(values)[self._right(values, way)]
        except ValueError:  # `task` reports it, with the row's line
            return None

    def _right(self, values: Values, way: str) -> int:
        answer, options = answer_in(str(self._get(values, self._target))), lettered(self._options_of(values))
        spellings: dict[str, Callable[[int], tuple[str, ...]]] = {
            "answer_text": lambda at: (options[at][3:], options[at]),
            "answer_letter": lambda at: tuple(
                form.format(ascii_lowercase[at]) for form in ("{}", "{}.", "({})", "{})")
            ),
            "answer_index": lambda at: (f"{at}", f"{at}.0"),
            "answer_number": lambda at: (f"{at + 1}", f"{at + 1}.0"),
        }
        for fold in (str, str.casefold):
            for at in range(len(options)):
                if fold(answer) in map(fold, spellings[way](at)):
                    return at
        raise ValueError(
            f"the answer {answer!r:.60} is not the {way.removeprefix('answer_')} of one of its {len(options)} options"
        )

    def _span(self, values: Values) -> tuple[float, float | None] | None:
        start, end, length = (_seconds(role, self._get(values, role)) for role in ("start", "end", "duration"))
        if start is None and end is None and length is None:
            return None
        start = start or 0.0
        end = start + length if length is not None else end
        if end is not None and end <= start:
            raise ValueError(f"its span must end after it starts, and is {start:g} to {end:g} s")
        return start, end


def _kind_of(file: Any) -> str | None:
    name = str(file.get("path") if isinstance(file, dict) else file)
    return KINDS.get(name.partition("?")[0].rpartition(".")[2].strip().lower())


def _seconds(role: str, value: Any) -> float | None:
    """A number, with a decimal comma too, or a clock's time. 1,250 could be either of two numbers."""
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) or not re.fullmatch(r"(\d+:){0,2}\d*[.,]?\d+([eE][-+]?\d+)?", text):
        raise ValueError(f"its {role} is {text!r:.40}. Write seconds, as 1.25 or 0:01.25")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))
