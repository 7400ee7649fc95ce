"""Puts the media engine behind ms-swift's Qwen templates, and runs their processor once for a group."""

import functools
import hashlib
import weakref
from copy import copy
from typing import Any

import numpy as np
import torch
from PIL import Image

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import pixels
from swift_omni_grpo.media.job import Clip
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.media.reading import engine, jobs_of
from swift_omni_grpo.models import SPECS, spec_of
from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.host import wrap

_TEMPLATE = "swift.template.templates.qwen:Qwen2VLTemplate"  # from which the later families' derive


@patch(f"{_TEMPLATE}._preprocess_inputs", "ms-swift 4.6", "it takes a decoder")
def media_engine(target: str) -> None:
    """Media are decoded in the caller's thread, once a sample, by frame count rather than by time."""

    @wrap(target)
    def _decode(original: Any, template: Any, inputs: Any) -> None:
        wants_raw = template.mode in ("vllm", "sglang", "lmdeploy")
        if spec_of(template).reads_media and not wants_raw:
            planned = list(jobs_of(template, inputs))
            for ((items, index), job), result in zip(planned, engine().read([job for _, job in planned]), strict=True):
                if isinstance(result, MediaError):
                    raise MediaError(result.file, result.reason)
                items[index] = Image.fromarray(np.asarray(result.frames)) if job.kind == "image" else result
        original(template, inputs)

    # The template goes on as ever, and its two readers find their work done.
    def _frames(original: Any, video: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if not isinstance(clip := video["video"], Clip):
            return original(video, *args, **kwargs)
        frames, times = torch.from_numpy(clip.frames), np.asarray(clip.times).tolist()
        timing = {"fps": 1.0, "frames_indices": times, "total_num_frames": len(times)}  # a timestamp is index / fps
        return (frames, timing) if kwargs.get("return_video_metadata") else frames, clip.fps

    for package in {spec.vision_utils for spec in SPECS}:
        wrap(f"{package}:fetch_video")(_frames)

    @wrap("swift.template.templates.qwen:load_audio")
    def _sound(original: Any, audio: Any, *args: Any, **kwargs: Any) -> Any:
        return audio.sound if isinstance(audio, Clip) else original(audio, *args, **kwargs)


@patch(f"{_TEMPLATE}._encode_truncated", "ms-swift 4.6", "a group is encoded once")
def one_processor_pass(target: str) -> None:
    """The processor runs on the same media once for each sample of a group."""
    memos: weakref.WeakKeyDictionary[Any, Memo[Any]] = weakref.WeakKeyDictionary()

    @wrap(target)
    def _(original: Any, template: Any, inputs: Any) -> Any:
        if not spec_of(template).reads_media:
            return original(template, inputs)
        memo = memos.setdefault(template.processor, Memo(_bytes_of))
        twin = copy(template)  # the processor that ms-swift saves and hands to others stays as it is
        twin.processor = _Remembering(template.processor, memo, getattr(template, "wants_bytes", False))
        return original(twin, inputs)


class _Remembering:
    """A processor, or one `part` of it, that does not repeat a recent call."""

    def __init__(self, processor: Any, memo: Memo[Any], wants_bytes: bool, part: str = "") -> None:
        self._processor, self._memo, self._wants_bytes, self._part = processor, memo, wants_bytes, part
        self._called = getattr(processor, part) if part else processor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._called, name)
        is_part = name in pixels.PARTS.values()
        return _Remembering(self._processor, self._memo, self._wants_bytes, name) if is_part else found

    def __call__(self, **kwargs: Any) -> Any:
        key = self._part + _digest(kwargs)
        outputs = self._memo.get(key, lambda: self._called(**kwargs | pixels.AS_BYTES))
        if not self._wants_bytes and pixels.PARTS.keys() & outputs.keys():
            outputs = self._memo.get(f"{key} normalised", functools.partial(self._normalised, outputs))
        return type(outputs)(dict(outputs))  # the template pops from it

    def _normalised(self, outputs: Any) -> Any:
        floats = {
            name: pixels.normalised(outputs[name], pixels.statistics(getattr(self._processor, part)))
            for name, part in pixels.PARTS.items()
            if name in outputs
        }
        return type(outputs)(dict(outputs) | floats)


def _bytes_of(outputs: Any) -> int:
    return sum(getattr(value, "nbytes", 0) for value in outputs.values())


def _digest(arguments: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(arguments.items()):
        digest.update(f"{name}={len(value) if isinstance(value, list) else value!r}".encode())
        for item in value if isinstance(value, list) else ():
            array = np.ascontiguousarray(repr(item) if isinstance(item, dict) else item)
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array.data)
    return digest.hexdigest()
