"""Turns the media of ms-swift's rows into jobs for this process's media engine."""

import base64
import contextlib
import functools
import io
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from swift.template import StdTemplateInputs
from swift.template.vision_utils import _check_path

from swift_omni_grpo.media import active_settings, span
from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.media.job import Job, Source
from swift_omni_grpo.models import spec_of

if TYPE_CHECKING:
    from swift.template import Template

# What a row's chat_template_kwargs may say about its videos.
_REQUEST = (
    "fps", "nframes", "min_frames", "max_frames", "video_start", "video_end", "raw_fps",
    "min_pixels", "max_pixels", "total_pixels", "resized_height", "resized_width",
)  # fmt: skip

_LONGEST_PATH = 400  # that has no dot, hyphen or underscore

Place = tuple[list[Any], int]  # where in a row's inputs a job's result belongs


@functools.cache
def engine() -> MediaEngine:
    """Return this process's media engine, which is created on first use."""
    return MediaEngine(active_settings.settings)


os.register_at_fork(after_in_child=engine.cache_clear)  # a data loader's worker inherits no thread


def reads_for(template: "Template") -> bool:
    """Return whether the media engine, and not ms-swift, decodes the media for this template."""
    return spec_of(template).reads_media and active_settings.settings.media_engine


def jobs_of_row(template: "Template", row: Mapping[str, Any]) -> list[Job]:
    """Return a job for each piece of a row's media that is not decoded yet."""
    inputs = StdTemplateInputs.from_dict(dict(row))
    return [job for _, job in jobs_of(template, inputs)]


def jobs_of(template: "Template", inputs: StdTemplateInputs) -> Iterator[tuple[Place, Job]]:
    """Yield a job for each piece of media in `inputs` that is not decoded yet, after the place for its result."""
    template._replace_image_tags(inputs)  # <img>PATH</img>, which ms-swift would read later by itself
    if not (inputs.images or inputs.videos or inputs.audios):
        return
    settings, spec, asked = active_settings.settings, spec_of(template), inputs.chat_template_kwargs
    limits = {
        "max_bytes": int(settings.max_media_gb * 1e9),
        "max_pixels": int(settings.max_media_megapixels * 1e6),
        "max_seconds": settings.max_media_seconds,
    }
    rate = (asked.get("sampling_rate") or _sampling_rate(template)) if spec.has_audio else None
    options: dict[str, dict[str, Any]] = {"image": limits, "audio": limits | {"rate": rate}}
    if "video" in spec.kinds:
        options["video"] = limits | {
            "request": {name: asked[name] for name in _REQUEST if asked.get(name) is not None},
            "constants": active_settings.vision_constants(spec),
            "patch_size": spec.video_patch_size or template.processor.image_processor.patch_size,
            "rate": rate if rate and getattr(template, "use_audio_in_video", False) else None,
            "backend": active_settings.video_backend(),
        }
    for kind in spec.kinds:
        items = getattr(inputs, f"{kind}s")
        for index, item in enumerate(items):
            item, part_of = span.split(item)
            is_list = kind == "video" and isinstance(item, list | tuple)
            sources = [_source(part) for part in (item if is_list else [item])]
            if all(sources):  # else it is decoded already
                job_kind: Any = "frames" if is_list else kind
                own = options[kind] if part_of is None else options.get("video", {}) | options[kind] | {"span": part_of}
                yield (items, index), Job(job_kind, tuple(filter(None, sources)), own)


def _sampling_rate(template: "Template") -> int:
    return getattr(template, "sampling_rate", None) or template.processor.feature_extractor.sampling_rate


def _source(item: object) -> Source | None:
    """Return the source of a media item, or None if it is decoded already.

    An item is whatever ms-swift accepts: a path, a URL, base64, bytes, or a data set's image record.
    """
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
        found = _check_path(path)
        if found and os.path.exists(found):
            return Source(found)
    # Many a missing path is valid base64. Only a tiny image's is as short as a path.
    if text.startswith(("data:", "iVBORw0K", "R0lGOD", "UklGR")) or len(text) > _LONGEST_PATH:
        encoded = text.partition(";base64,")[2] if text.startswith("data:") else text
        with contextlib.suppress(ValueError):  # then it is a path after all, and is named
            return Source(content=base64.b64decode("".join(encoded.split()), validate=True))
    return Source(os.path.abspath(os.path.join(os.environ.get("ROOT_IMAGE_DIR", ""), os.path.expanduser(path[:500]))))
