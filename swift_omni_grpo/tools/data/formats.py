"""The published formats: the fields of each one's rows, and the task that a row poses."""

import re
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints

CHOICE, LABEL, SPAN = "multiple choice", "label", "temporal grounding"

Text = Annotated[str, StringConstraints(min_length=1)]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
OptionalSeconds = Annotated[Seconds | None, BeforeValidator(lambda value: None if value == "" else value)]
Kind = Literal["image", "video", "audio"]

_MEDIA_TAG = re.compile(r"<(?:image|video|audio)>\s*")
_ANSWER_BLOCK = re.compile(r"<answer>(.*?)</answer>", re.I | re.S)
_REASON = "Reason inside <think> </think> tags, then give {} inside <answer> </answer> tags."
_ANSWERS = {
    CHOICE: "only the letter of your option",
    LABEL: "only the label",
    SPAN: 'the start and the end in seconds, as "START to END",',
    "numerical": "only the number",
    "regression": "only the number",
}


@dataclass(frozen=True)
class Task:
    question: str
    instruction: str
    solution: str
    problem_type: str
    media: dict[Kind, str]
    options: list[str] = field(default_factory=list)
    duration: float | None = None
    window: tuple[float, float] | None = None  # of the source video, which the file may have been cut from already


class Format(BaseModel):
    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    title: ClassVar[str]
    problem_kind: ClassVar[str]  # the usual problem_type
    rewards: ClassVar[str]  # what --reward_funcs suit that type
    variables: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def required(cls) -> list[str]:
        return [name for name, info in cls.model_fields.items() if info.is_required()]

    def task(self) -> Task:
        """Raises ValueError where the fields contradict each other."""
        raise NotImplementedError


class AvqaR1(Format):
    title = "AVQA-R1-6K"
    problem_kind = CHOICE
    rewards = "omni_choice omni_format"

    problem: Text
    problem_type: Text
    solution: Text
    path: dict[Kind, str | None] | str
    data_type: str | None = None
    options: list[Text] | None = None

    def task(self) -> Task:
        kind = " ".join(re.split(r"[\s_-]+", self.problem_type.lower()))
        is_choice = kind == CHOICE
        options, solution = _lettered(self.options or []), _answer_in(self.solution)
        if is_choice and solution.upper() not in [option[0] for option in options]:
            raise ValueError(f"the solution {solution!r} is not the letter of one of its {len(options)} options")
        return Task(
            _question(self.problem),
            _REASON.format(_ANSWERS.get(kind, "only your answer")),
            solution.upper() if is_choice else solution,
            CHOICE if is_choice else self.problem_type,
            self._media(),
            options,
        )

    def _media(self) -> dict[Kind, str]:
        paths: dict[Any, Any] = self.path if isinstance(self.path, dict) else {self.data_type: self.path}
        media = {kind: paths[kind] for kind in ("image", "video", "audio") if paths.get(kind)}
        if isinstance(self.path, str) and self.path and not media:
            raise ValueError(f"path is one file, so data_type must be image, video or audio, not {self.data_type!r}")
        for kind in re.findall("image|video|audio", self.data_type or ""):
            if kind not in media and not (kind == "audio" and "video" in media):
                raise ValueError(f"data_type is {self.data_type!r}, but path names no {kind}")
        return media  # type: ignore[return-value]


class R1Aqa(Format):
    title = "R1-AQA"
    problem_kind = CHOICE
    rewards = "omni_choice omni_format"
    variables = ("OMNI_GRPO_FORMAT_TAGS=answer",)

    question_text: Text
    multi_choice: list[Text]
    answer: int
    audio_path: Text

    def task(self) -> Task:
        options = _lettered(self.multi_choice)
        if not 0 <= self.answer < len(options):
            raise ValueError(f"answer is {self.answer}, but there are {len(options)} options, counted from 0")
        instruction = f"Give {_ANSWERS[CHOICE]} inside <answer> </answer> tags."
        letter = ascii_uppercase[self.answer]
        return Task(_question(self.question_text), instruction, letter, CHOICE, {"audio": self.audio_path}, options)


class Turn(BaseModel):
    speaker: str = Field(validation_alias=AliasChoices("from", "role"))
    value: str = Field(validation_alias=AliasChoices("value", "content"))


class R1Omni(Format):
    title = "R1-Omni"
    problem_kind = LABEL
    rewards = "omni_label omni_format"
    variables = ("USE_AUDIO_IN_VIDEO=true",)  # its <audio> tag means the video's own sound

    video: Text
    conversations: list[Turn]

    def task(self) -> Task:
        speakers = [turn.speaker.strip().lower() for turn in self.conversations]
        if speakers not in (["human", "gpt"], ["user", "assistant"]):
            raise ValueError(f"conversations must hold one human turn and then one gpt turn, not {speakers}")
        question, answer = (turn.value for turn in self.conversations)
        instruction = "" if "<answer>" in question else _REASON.format(_ANSWERS[LABEL])
        return Task(_question(question), instruction, _answer_in(answer), LABEL, {"video": self.video})


class TimeR1(Format):
    title = "Time-R1"
    problem_kind = SPAN
    rewards = "omni_temporal_iou_r1 omni_format"

    video: Text
    sentence: Text
    timestamp: tuple[Seconds, Seconds]  # counted from video_start
    duration: Annotated[Seconds, Field(gt=0)]
    video_start: OptionalSeconds = None
    video_end: OptionalSeconds = None

    def task(self) -> Task:
        start, end = self.timestamp
        if start >= end:
            raise ValueError(f"timestamp must end after it starts, and is {[start, end]}")
        if start >= self.duration:
            raise ValueError(f"timestamp starts at {start} s, after the duration of {self.duration} s")
        window = None
        if self.video_start is not None or self.video_end is not None:
            first = self.video_start or 0.0
            window = (first, first + self.duration if self.video_end is None else self.video_end)
            if window[0] >= window[1]:
                raise ValueError(f"video_end ({window[1]}) must come after video_start ({window[0]})")
        return Task(
            f'When does this happen in the video: "{_question(self.sentence)}"',
            _REASON.format(_ANSWERS[SPAN]),
            f"{round(start, 3)} to {round(end, 3)}",
            SPAN,
            {"video": self.video},
            duration=self.duration,
            window=window,
        )


FORMATS: dict[str, type[Format]] = {kind.title.lower(): kind for kind in (AvqaR1, R1Aqa, R1Omni, TimeR1)}


def _question(text: str) -> str:
    """Without media tags: ms-swift needs exactly one for each file, and the converter writes those."""
    if question := _MEDIA_TAG.sub("", text).strip():
        return question
    raise ValueError("its question is empty")


def _answer_in(text: str) -> str:
    """As it is spelt: the rewards' own reader would also normalise it."""
    final = text.rpartition("</think>")[2]
    answers = {answer.strip() for answer in _ANSWER_BLOCK.findall(final) or [final]}
    if len(answers) != 1 or answers == {""}:
        raise ValueError(f"no single answer can be read from {text[-60:]!r}")
    return answers.pop()


def _lettered(options: list[str]) -> list[str]:
    """As "A. text". Letters count as labels only if every option has its own: "A. A. Milne" alone is a name."""
    if len(options) > len(ascii_uppercase):
        raise ValueError(f"it has {len(options)} options, more than there are letters")
    pairs = list(zip(ascii_uppercase, options, strict=False))
    labelled = [re.fullmatch(rf"\(?{letter}[.):、]\s*(.+)", text, re.S) for letter, text in pairs]
    if all(labelled):
        return [f"{letter}. {match[1]}" for (letter, _), match in zip(pairs, labelled, strict=True) if match]
    return [f"{letter}. {text}" for letter, text in pairs]
