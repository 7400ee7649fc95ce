"""Lists the names that data sets usually give their columns, by role. Earlier ones are preferred."""

import functools
import json
import re
from collections.abc import Collection, Mapping

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.wording import suggestion

AUDIOS = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "sph", "wma")
VIDEOS = ("mp4", "mkv", "webm", "avi", "mov", "flv", "mpg", "m4v")
IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "heic")
KINDS = dict.fromkeys(AUDIOS, "audio") | dict.fromkeys(VIDEOS, "video") | dict.fromkeys(IMAGES, "image")


def _of(kind: str) -> tuple[str, ...]:
    """Return the usual names of a column of audio, images or videos."""
    return kind, f"{kind}s", *(f"{kind}_{end}" for end in ("path", "filepath", "file", "filename", "url"))


# A WebDataset names its columns by their files' endings.
ROLES: dict[str, tuple[str, ...]] = {
    "image": (*_of("image"), "img", "img_path", *IMAGES),
    "video": (*_of("video"), *VIDEOS),
    "audio": (*_of("audio"), "wav_path", "wav_filename", "sound", *AUDIOS),
    "file": ("file", "file_name", "filename", "path", "file_path", "filepath"),  # of a kind that its ending tells
    "question": ("question", "query", "prompt", "problem", "instruction", "question_text"),
    "options": ("options", "choices", "choice", "multi_choice", "candidates", "option"),
    "answer": (
        "answer",
        "solution",
        "correct_answer",
        "answer_key",
        "response",
        "target",
        "correct_choice",
        "correct_option",
        "ground_truth",
    ),
    "answer_text": ("answer_text",),
    "answer_letter": ("answer_letter",),
    "answer_index": ("answer_index", "answer_idx"),  # from 0
    "answer_number": ("answer_number",),  # from 1
    "transcript": ("transcript", "sentence", "transcription", "text", "txt", "normalized_text", "raw_text"),
    "translation": ("translation", "tgt_text"),
    "label": ("label", "class", "cls", "emotion", "intent"),
    "caption": ("caption", "description", "expression", "phrase"),
    "span": ("span", "spans", "timestamp", "timestamps", "relevant_windows"),
    "box": ("box", "boxes", "bbox", "bboxes"),
    "box_xywh": ("box_xywh",),
    "start": ("start", "offset", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
    "fps": ("fps",),  # of a folder of frames
    "recording": ("recording",),
    "problem_type": ("problem_type",),
    "id": ("id", "utt_id", "utterance_id", "uid", "qid", "question_id", "problem_id", "key"),
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
MEDIA = ("image", "video", "audio")
MEDIA_ROLES = (*MEDIA, "file")
# Each of these roles names the right option in one way.
ANSWER_ROLES = ("answer_text", "answer_letter", "answer_index", "answer_number")
CONVERSATIONS = ("messages", "conversation", "conversations")


@functools.lru_cache(maxsize=1024)
def snake_case(name: object) -> str:
    """Return a name in lower case, with one underscore between its words."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower()).strip("_")


def natural_key(name: object) -> list[int | str]:
    """Return a key by which `frame_2` sorts before `frame_10`."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(name)))]


def kind_of(file: object) -> str | None:
    """Return the kind of media that a file's ending tells. Of a list, the first item counts."""
    file = file[0] if isinstance(file, list) and file else file
    name = file.get("path") if isinstance(file, dict) else file
    stem, _, ending = name.partition("?")[0].rpartition(".") if isinstance(name, str) else ("", "", "")
    return KINDS.get(ending.strip().lower()) if stem else None


def one_of(names: Collection[str], text: str | None, noun: str) -> str | None:
    """Return the name that the value of a flag, such as --task, spells."""
    name = text and snake_case(text).replace("_or_", "_").replace("_", "-")
    if name is not None and name not in names:
        hint = suggestion(name, names, "")
        raise ConfigError(f"There is no {noun} {text!r}. {hint} The {noun}s are {', '.join(names)}.")
    return name


def read_columns(text: str | None) -> dict[str, str]:
    """Parse --columns, which is `old=new,old=new` or, as in ms-swift, a JSON object."""
    text = text or ""
    try:
        pairs = json.loads(text).items() if "{" in text else [pair.split("=") for pair in text.split(",") if pair]
        return {old.strip(): new.strip() for old, new in pairs}
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"--columns {text} cannot be read. Write it as words=transcript,clip=audio.") from error


def require_known(columns: dict[str, str], present: Mapping[str, str], fields: Collection[str]) -> None:
    """Refuse --columns that name no column, or no role. `fields` are those of the source's published format."""
    for column, role in columns.items():
        if snake_case(column) not in present:
            hint = suggestion(column, present.values(), f"The rows have {', '.join(present.values())}.")
            raise ConfigError(f"--columns names {column!r}, which is no column. Write COLUMN=ROLE. {hint}")
        is_option = re.fullmatch(r"((option|choice)_?)?([a-z]|\d+)", snake_case(role))
        if not (is_option or snake_case(role) in (*ROLE_OF, *CONVERSATIONS, *fields, "ignore")):
            hint = suggestion(role, ROLES, f"The roles are {', '.join(ROLES)} and ignore.")
            raise ConfigError(f"--columns gives {column} the role {role!r}, which does not exist. {hint}")
