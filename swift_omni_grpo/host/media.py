"""Puts the media engine behind ms-swift's Omni templates."""

import base64
import contextlib
import functools
import hashlib
import io
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from PIL import Image

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.host import media_settings
from swift_omni_grpo.host.families import FAMILIES, QWEN3, family_of
from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.media.job import Clip, Job, Source
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.host import patch, seam, wrap

# What a row's chat_template_kwargs may say about its videos.
_REQUEST = (
    "fps", "nframes", "min_frames", "max_frames", "video_start", "video_end",
    "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width",
)  # fmt: skip

_LONGEST_PATH = 400  # that has no dot, hyphen or underscore

Place = tuple[list[Any], int]  # where in a row's inputs a job's result belongs


@functools.cache
def engine() -> MediaEngine:
    return MediaEngine(Settings.load())


os.register_at_fork(after_in_child=engine.cache_clear)  # a data loader's worker inherits no thread


def reads_for(template: Any) -> bool:
    return family_of(template) is not None and Settings.load().media_engine


def jobs_of_row(template: Any, row: Mapping[str, Any]) -> list[Job]:
    inputs = seam("swift.template:StdTemplateInputs").from_dict(dict(row))
    return [job for _, job in _jobs(template, inputs)]


@patch
def media_engine() -> None:
    """ms-swift 4.6 decodes in the caller's thread, once a sample, by frame count rather than by time."""

    @wrap("swift.template.templates.qwen:Qwen2_5OmniTemplate._preprocess_inputs")
    def _decode(original: Any, template: Any, inputs: Any) -> None:
        if family_of(template) and template.mode not in ("vllm", "sglang", "lmdeploy"):  # those want raw media
            planned = list(_jobs(template, inputs))
            for ((items, index), job), result in zip(planned, engine().read([job for _, job in planned]), strict=True):
                if isinstance(result, MediaError):
                    raise MediaError(result.file, result.reason)
                items[index] = Image.fromarray(np.asarray(result.frames)) if job.kind == "image" else result
        original(template, inputs)

    # The template goes on as ever, and its two readers find their work done.
    @wrap("qwen_omni_utils:fetch_video")
    def _frames(original: Any, request: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        clip = request["video"]
        return (
            (torch.from_numpy(clip.frames), clip.fps) if isinstance(clip, Clip) else original(request, *args, **kwargs)
        )

    @wrap("swift.template.templates.qwen:load_audio")
    def _sound(original: Any, audio: Any, *args: Any, **kwargs: Any) -> Any:
        return audio.sound if isinstance(audio, Clip) else original(audio, *args, **kwargs)


@patch
def one_processor_pass() -> None:
    """ms-swift 4.6 runs the processor on the same media once for each sample of a group."""
    memos: weakref.WeakKeyDictionary[Any, Memo[Any]] = weakref.WeakKeyDictionary()

    def call(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs.get("text") != "":  # only the template calls it without text
            return original(processor, *args, **kwargs)
        memo = memos.setdefault(processor, Memo(lambda outputs: sum(value.nbytes for value in outputs.values())))
        outputs = memo.get(_digest(kwargs), lambda: original(processor, **kwargs))
        return type(outputs)(dict(outputs))  # the template pops from it

    for family in FAMILIES.values():
        wrap(family.transformers("processing", "Processor.__call__"))(call)


def _digest(arguments: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(arguments.items()):
        digest.update(f"{name}={len(value) if isinstance(value, list) else value!r}".encode())
        for item in value if isinstance(value, list) else ():
            array = np.ascontiguousarray(item)
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array.data)
    return digest.hexdigest()


def _jobs(template: Any, inputs: Any) -> Iterator[tuple[Place, Job]]:
    template._replace_image_tags(inputs)  # <img>PATH</img>, which ms-swift would read later by itself
    if not (inputs.images or inputs.videos or inputs.audios):
        return
    settings, asked = Settings.load(), inputs.chat_template_kwargs
    limits = {
        "max_bytes": int(settings.max_media_gb * 1e9),
        "max_pixels": int(settings.max_media_megapixels * 1e6),
        "max_seconds": settings.max_media_seconds,
    }
    rate = asked.get("sampling_rate") or template.sampling_rate
    video = limits | {
        "request": {name: asked[name] for name in _REQUEST if asked.get(name) is not None},
        "constants": media_settings.vision_constants(),
        "patch_size": template.processor.image_processor.patch_size if family_of(template) is QWEN3 else 14,
        "rate": rate if template.use_audio_in_video else None,
        "backend": media_settings.video_backend(settings),
    }
    kinds: list[tuple[Any, list[Any], dict[str, Any]]] = [
        ("image", inputs.images, limits),
        ("audio", inputs.audios, limits | {"rate": rate}),
        ("video", inputs.videos, video),
    ]
    for kind, items, options in kinds:
        for index, item in enumerate(items):
            is_list = kind == "video" and isinstance(item, list | tuple)
            sources = [_source(part) for part in (item if is_list else [item])]
            if all(sources):  # else it is decoded already
                yield (items, index), Job("frames" if is_list else kind, tuple(filter(None, sources)), options)


def _source(item: Any) -> Source | None:
    """Whatever ms-swift accepts: a path, a URL, base64, bytes, or a data set's image record."""
    if isinstance(item, Mapping):
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes | io.BytesIO):
        return Source(content=item if isinstance(item, bytes) else item.getvalue())
    if not isinstance(item, str):
        return None
    text = item.strip()
    if Source(text).is_url:
        return Source(text)
    literal = text.removeprefix("file://localhost").removeprefix("file://")
    for path in (literal, unquote(literal)) if literal != text else (text,):
        found = seam("swift.template.vision_utils:_check_path")(path)
        if found and os.path.exists(found):
            return Source(found)
    # Many a missing path is valid base64. Only a tiny picture's is as short as a path.
    if text.startswith(("data:", "iVBORw0K", "R0lGOD", "UklGR")) or len(text) > _LONGEST_PATH:
        encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
        with contextlib.suppress(ValueError):  # then it is a path after all, and is named
            return Source(content=base64.b64decode("".join(encoded.split()), validate=True))
    return Source(os.path.abspath(os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), os.path.expanduser(path[:500]))))
