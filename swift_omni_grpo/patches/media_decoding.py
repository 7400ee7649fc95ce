"""Puts the media engine behind ms-swift's Omni templates, and runs their processor once for a group."""

import hashlib
import weakref
from typing import Any

import numpy as np
import torch
from PIL import Image

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media.job import Clip
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.media.reading import engine, jobs_of
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.host import wrap


@patch("swift.template.templates.qwen:Qwen2_5OmniTemplate._preprocess_inputs", "ms-swift 4.6", "it takes a decoder")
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
    @wrap("qwen_omni_utils:fetch_video")
    def _frames(original: Any, video: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        clip = video["video"]
        return (torch.from_numpy(clip.frames), clip.fps) if isinstance(clip, Clip) else original(video, *args, **kwargs)

    @wrap("swift.template.templates.qwen:load_audio")
    def _sound(original: Any, audio: Any, *args: Any, **kwargs: Any) -> Any:
        return audio.sound if isinstance(audio, Clip) else original(audio, *args, **kwargs)


@patch("{spec.processor}.__call__", "ms-swift 4.6", "a group is encoded once")
def one_processor_pass(target: str) -> None:
    """The processor runs on the same media once for each sample of a group."""
    memos: weakref.WeakKeyDictionary[Any, Memo[Any]] = weakref.WeakKeyDictionary()

    @wrap(target)
    def _(original: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs.get("text") != "":  # only the template calls it without text
            return original(processor, *args, **kwargs)
        memo = memos.setdefault(processor, Memo(lambda outputs: sum(value.nbytes for value in outputs.values())))
        outputs = memo.get(_digest(kwargs), lambda: original(processor, **kwargs))
        return type(outputs)(dict(outputs))  # the template pops from it


def _digest(arguments: dict[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(arguments.items()):
        digest.update(f"{name}={len(value) if isinstance(value, list) else value!r}".encode())
        for item in value if isinstance(value, list) else ():
            array = np.ascontiguousarray(item)
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array.data)
    return digest.hexdigest()
