"""The names that data sets usually give their columns, by what the column is for. Earlier ones are preferred."""

import json
import re

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.wording import suggestion

SOUNDS = ("wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "aiff", "sph", "wma")
VIDEOS = ("mp4", "mkv", "webm", "avi", "mov", "flv", "mpg", "m4v")
IMAGES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "heic")
KINDS = dict.fromkeys(SOUNDS, "audio") | dict.fromkeys(VIDEOS, "video") | dict.fromkeys(IMAGES, "image")


def _of(kind: str) -> tuple[str, ...]:
    return kind, f"{kind}s", *(f"{kind}_{end}" for end in ("path", "filepath", "file", "filename", "url"))


# A WebDataset names its columns by their files' endings.
ROLES: dict[str, tuple[str, ...]] = {
    "image": (*_of("image"), *IMAGES),
    "video": (*_of("video"), *VIDEOS),
    "audio": (*_of("audio"), "wav_path", "wav_filename", "sound", *SOUNDS),
    "file": ("file", "file_name", "filename", "path", "file_path", "filepath"),  # of a kind that its ending tells
    "question": ("question", "query", "prompt", "problem", "instruction", "question_text"),
    "options": ("options", "choices", "choice", "multi_choice", "candidates"),
    "answer": ("answer", "solution", "correct_answer", "answer_key", "response", "target"),
    "answer_text": ("answer_text",),
    "answer_letter": ("answer_letter",),
    "answer_index": ("answer_index", "answer_idx"),  # from 0
    "answer_number": ("answer_number",),  # from 1
    "transcript": ("transcript", "sentence", "transcription", "text", "txt", "normalized_text", "raw_text"),
    "label": ("label", "class", "cls", "emotion", "intent"),
    "caption": ("caption", "description"),
    "start": ("start", "offset", "start_time", "begin", "begin_time"),
    "end": ("end", "end_time"),
    "duration": ("duration",),
    "problem_type": ("problem_type",),
    "id": ("id", "utt_id", "utterance_id", "uid", "qid", "question_id", "problem_id", "key"),
}
CONVERSATIONS = ("messages", "conversation", "conversations")


def plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().lower()).strip("_")


def read_columns(text: str | None) -> dict[str, str]:
    """--columns: `old=new,old=new`, or a JSON object as in ms-swift."""
    try:
        pairs = (
            json.loads(text).items()
            if text and "{" in text
            else [pair.split("=") for pair in (text or "").split(",") if pair]
        )
        return {old.strip(): new.strip() for old, new in pairs}
    except (ValueError, AttributeError) as error:
        raise ConfigError(f"--columns {text} cannot be read. Write it as words=transcript,clip=audio.") from error


def require_present(columns: dict[str, str], present: list[str]) -> None:
    for old in columns:
        if plain(old) not in map(plain, present):
            hint = suggestion(old, present, f"The rows have {', '.join(present)}.")
            raise ConfigError(f"--columns names {old!r}, which is no column. Write COLUMN=ROLE. {hint}")
