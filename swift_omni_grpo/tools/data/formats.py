"""Defines the published formats: the fields of each one's rows, and the task that a row poses."""

import re
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from swift_omni_grpo.tools.data.cells import spans
from swift_omni_grpo.tools.data.choices import choice_task, lettered, unlettered
from swift_omni_grpo.tools.data.reader import Values
from swift_omni_grpo.tools.data.task import BRIEF, CHOICE, LABEL, REASON, SPAN, Task, answer_in, question_in, span_task

_TIMES = re.compile(r"\s*(\d+(?:\.\d+)?)\s*-\s*(\d+(?:\.\d+)?)\s*")
Text = Annotated[str, StringConstraints(min_length=1)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
OptionalSeconds = Annotated[Seconds | None, BeforeValidator(lambda value: None if value == "" else value)]


class Format(BaseModel):
    """A row of a published data set. Each subclass declares the fields of one set."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    title: ClassVar[str]
    usual_type: ClassVar[str] = CHOICE  # the problem_type of most rows
    rewards: ClassVar[str] = "omni_choice"  # what --reward_funcs suit that type
    variables: ClassVar[tuple[str, ...]] = ()
    also_has: ClassVar[tuple[str, ...]] = ()  # fields that tell it from other sets with the same usual names
    media_folder: ClassVar[str] = ""  # beside its file

    @classmethod
    def required(cls) -> list[str]:
        """Return the fields that every row must have."""
        return [name for name, info in cls.model_fields.items() if info.is_required()]

    @classmethod
    def fits(cls, values: Values) -> bool:
        """Return whether a row has this format's fields."""
        return {*cls.required(), *cls.also_has} <= values.keys()

    @classmethod
    def task_of(cls, values: Values) -> Task:
        """Return what a row asks. Raise ValueError with the first field that is missing or faulty."""
        try:
            return cls.model_validate(values).task()
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            cause = f"{name} is {first['input']!r:.60}. {first['msg']}"
            raise ValueError(f"it has no {name}" if first["type"] == "missing" else cause) from error

    def task(self) -> Task:
        """Return what the row asks. Raise ValueError where its fields contradict each other."""
        raise NotImplementedError


class AvqaR1(Format):
    title = "AVQA-R1-6K"
    rewards = "omni_choice omni_format"

    problem: Text
    problem_type: Text
    solution: Text
    path: dict[Literal["image", "video", "audio"], str | None] | str
    data_type: str | None = None
    options: list[Text] | None = None

    def task(self) -> Task:
        options, solution, media = self.options or [], answer_in(self.solution), self._media()
        if re.split(r"[\s_-]+", self.problem_type.lower()) == CHOICE.split():
            return replace(choice_task(self.problem, options, solution, "answer_letter", media), instruction=REASON)
        shown = lettered(unlettered(options))
        return Task("\n".join([question_in(self.problem), *shown]), solution, self.problem_type, media, REASON, shown)

    def _media(self) -> dict[str, list[str]]:
        paths: dict[Any, Any] = self.path if isinstance(self.path, dict) else {self.data_type: self.path}
        media = {kind: [paths[kind]] for kind in ("image", "video", "audio") if paths.get(kind)}
        if isinstance(self.path, str) and self.path and not media:
            raise ValueError(f"path is one file, so data_type must be image, video or audio, not {self.data_type!r}")
        for kind in re.findall("image|video|audio", self.data_type or ""):
            if kind not in media and not (kind == "audio" and "video" in media):
                raise ValueError(f"data_type is {self.data_type!r}, but path names no {kind}")
        return media


class R1Aqa(Format):
    title = "R1-AQA"
    rewards = "omni_choice omni_format"
    variables = ("OMNI_GRPO_FORMAT_TAGS=answer",)

    question_text: Text
    multi_choice: list[Text]
    answer: int
    audio_path: Text

    def task(self) -> Task:
        media = {"audio": [self.audio_path]}
        return choice_task(self.question_text, self.multi_choice, str(self.answer), "answer_index", media)


class Turn(BaseModel):
    """One turn of a conversation, as ShareGPT or as OpenAI names its fields."""

    speaker: str = Field(validation_alias=AliasChoices("from", "role"))
    value: str = Field(validation_alias=AliasChoices("value", "content"))


class R1Omni(Format):
    title = "R1-Omni"
    usual_type = LABEL
    rewards = "omni_label omni_format"
    variables = ("USE_AUDIO_IN_VIDEO=true",)  # its <audio> tag means the video's audio track

    video: Text
    conversations: list[Turn]

    def task(self) -> Task:
        speakers = [turn.speaker.strip().lower() for turn in self.conversations]
        if speakers not in (["human", "gpt"], ["user", "assistant"]):
            raise ValueError(f"conversations must hold one human turn and then one gpt turn, not {speakers}")
        question, answer = (turn.value for turn in self.conversations)
        instruction = "" if "<answer>" in question else REASON
        return Task(question_in(question), answer_in(answer), LABEL, {"video": [self.video]}, instruction)


class TimeR1(Format):
    title = "Time-R1"
    usual_type = SPAN
    rewards = "omni_temporal_iou_r1 omni_format"

    video: Text
    sentence: Text
    timestamp: tuple[Seconds, Seconds]  # counted from video_start
    duration: Annotated[Seconds, Field(gt=0)]
    video_start: OptionalSeconds = None
    video_end: OptionalSeconds = None

    def task(self) -> Task:
        if self.timestamp[0] >= self.duration:
            raise ValueError(f"timestamp starts at {self.timestamp[0]} s, after the duration of {self.duration} s")
        window = None
        if self.video_start is not None or self.video_end is not None:
            first = self.video_start or 0.0
            window = (first, first + self.duration if self.video_end is None else self.video_end)
            if window[0] >= window[1]:
                raise ValueError(f"video_end ({window[1]}) must come after video_start ({window[0]})")
        task = span_task(question_in(self.sentence), spans(self.timestamp), {"video": [self.video]}, self.duration)
        return replace(task, instruction=REASON, window=window)


class Mmau(Format):
    title, also_has = "MMAU", ("task",)

    question: Text
    choices: list[str]
    answer: Text
    audio_id: Text

    def task(self) -> Task:
        return choice_task(self.question, self.choices, self.answer, "answer_text", {"audio": [self.audio_id]})


class Mmar(Format):
    title, also_has = "MMAR", ("modality",)

    question: Text
    choices: list[str]
    answer: Text
    audio_path: Text

    def task(self) -> Task:
        return choice_task(self.question, self.choices, self.answer, "answer_text", {"audio": [self.audio_path]})


class DailyOmni(Format):
    title = "Daily-Omni"
    variables = ("USE_AUDIO_IN_VIDEO=true",)
    media_folder = "Videos"

    question: Text
    choice: list[Text]
    answer: Text
    video_id: Text

    def task(self) -> Task:
        video = f"{self.video_id}/{self.video_id}_video.mp4"
        return choice_task(self.question, self.choice, self.answer, "answer_letter", {"video": [video]})


class TvgBench(Format):
    title = "TVGBench"
    usual_type = SPAN
    rewards = "omni_temporal_iou"

    path: Text
    question: Text
    answer: Text
    duration: Annotated[Seconds, Field(gt=0)]
    start: OptionalSeconds = None
    end: OptionalSeconds = None

    @classmethod
    def fits(cls, values: Values) -> bool:
        """Return whether a row is TVGBench's. Many sets have its four fields, so the answer must be a time span."""
        return super().fits(values) and bool(_TIMES.fullmatch(str(values["answer"]))) and "options" not in values

    def task(self) -> Task:
        if not (times := _TIMES.fullmatch(self.answer)):
            raise ValueError(f"the answer {self.answer!r} is not START-END in seconds")
        start, end = map(float, times.groups())
        end += 0.001 * (start == end)  # a few are an instant, which no answer overlaps; papers count them all the same
        fields = {"video": self.path, "sentence": self.question, "timestamp": (start, end), "duration": self.duration}
        task = TimeR1.model_validate(fields | {"video_start": self.start, "video_end": self.end}).task()
        return replace(task, instruction=BRIEF)


_PUBLISHED = (AvqaR1, R1Aqa, R1Omni, TimeR1, Mmau, Mmar, DailyOmni, TvgBench)
FORMATS: dict[str, type[Format]] = {kind.title.lower(): kind for kind in _PUBLISHED}
