"""Turns what a tool returns into the text and the media of a message."""

import base64
import io
import json
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile
from PIL import Image

if TYPE_CHECKING:
    from swift.template import Template

KINDS = ("image", "audio", "video")


@dataclass(frozen=True)
class Item:
    """One piece of media in a result, as a row would hold it."""

    kind: str
    source: str
    seconds: tuple[float, float] | None = None  # the part of the row's recording that it shows


def parts_of(result: object) -> Iterator[str | Item]:
    """Yield a result's text and media, in order. Media are inlined, since the tool may delete or reuse its files."""
    if isinstance(result, str | Item):
        yield result
    elif isinstance(result, Image.Image):
        result.convert("RGBA" if result.has_transparency_data else "RGB").save(file := io.BytesIO(), "PNG")
        yield _inline("image/png", file.getvalue())
    elif isinstance(result, Path):
        yield _inline(mimetypes.guess_type(result)[0] or result.name, result.read_bytes())
    elif _is_audio(result):
        samples, rate = result  # type: ignore[misc]
        soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")  # type: ignore[has-type]
        yield _inline("audio/wav", file.getvalue())
    elif isinstance(result, list | tuple) and any(map(_is_media, result)):
        yield from (part for one in result for part in parts_of(one))
    else:
        yield json.dumps(result, ensure_ascii=False)


def as_plain_text(text: str, template: "Template") -> str:
    """Return `text` with a space in each tag or special token, which would open a file, place media or end the turn."""
    special = [token.content for token in template.tokenizer.added_tokens_decoder.values() if token.special]
    tags = "|".join(map(re.escape, [*special, *template.special_tokens, "<img>"])) + r"|\{\{[A-Z01]+\}\}"
    return re.sub(tags, lambda tag: f"{tag[0][0]} {tag[0][1:]}", text).encode(errors="replace").decode()


def _is_audio(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], np.ndarray)


def _is_media(result: object) -> bool:
    return isinstance(result, Item | Image.Image | Path) or _is_audio(result)


def _inline(media_type: str, content: bytes) -> Item:
    if (kind := media_type.partition("/")[0]) not in KINDS:
        raise TypeError(f"it returned a file that is no image, audio or video by its name: {media_type}")
    return Item(kind, f"data:{media_type};base64,{base64.b64encode(content).decode()}")
