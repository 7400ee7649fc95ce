"""Puts the media engine behind ms-swift's templates, and runs their processor once for a group."""

import hashlib
import weakref
from copy import copy, deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_flatten

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import audio_window, pixels
from swift_omni_grpo.media.job import Clip, Job
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.media.probe import untruncated
from swift_omni_grpo.media.reading import engine, jobs_of
from swift_omni_grpo.models import SPECS, spec_of
from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template
    from transformers import BatchFeature, SequenceFeatureExtractor

_TEMPLATE = "swift.template:Template"
_PARTS = (*pixels.PARTS.values(), "feature_extractor")
_processed: weakref.WeakKeyDictionary[Any, Memo[Any]] = weakref.WeakKeyDictionary()  # each processor's recent outputs


class _Samples(np.ndarray):
    """Decoded audio with its sampling rate, which replaces a row's file. A processor takes it as any other array."""

    rate: int


@patch(f"{_TEMPLATE}._preprocess_inputs", "ms-swift 4.6", "it takes a decoder")
def media_engine(target: str) -> None:
    """Media are decoded in the caller's thread, once a sample, by frame count rather than by time."""

    @wrap(target)
    def _decode(original: Original, template: "Template", inputs: "StdTemplateInputs") -> None:
        spec = spec_of(template)
        wants_files = spec.vision_utils and template.mode in ("vllm", "sglang", "lmdeploy")
        if spec.reads_media and not wants_files:
            planned = list(jobs_of(template, inputs))
            for ((items, index), job), result in zip(planned, engine().read([job for _, job in planned]), strict=True):
                if isinstance(result, MediaError):
                    raise MediaError(result.file, result.reason)
                items[index] = _for_template(result, job)
        original(template, inputs)

    # The template runs unchanged, and its video and audio readers return what is already decoded.
    def _frames(original: Original, video: dict[str, Any], *args: object, **kwargs: object) -> Any:
        if not isinstance(clip := video["video"], Clip):
            return original(video, *args, **kwargs)
        frames, times = torch.from_numpy(clip.frames), np.asarray(clip.times).tolist()
        timing = {"fps": 1.0, "frames_indices": times, "total_num_frames": len(times)}  # a timestamp is index / fps
        return (frames, timing) if kwargs.get("return_video_metadata") else frames, clip.fps

    for package in {spec.vision_utils for spec in SPECS if spec.vision_utils}:
        wrap(f"{package}:fetch_video")(_frames)

    def _audio(original: Original, audio: object, *args: object, **kwargs: object) -> Any:
        if not isinstance(audio, Clip | np.ndarray):
            return original(audio, *args, **kwargs)
        if isinstance(audio, Clip) and audio.made_up_audio:
            audio_window.allow_cut(np.asarray(audio.audio))
        return audio.audio if isinstance(audio, Clip) else np.asarray(audio), getattr(audio, "rate", None)

    for reader in ("_load_audio_librosa", "_load_audio_soundfile_pyav"):
        wrap(f"swift.template.vision_utils:{reader}")(_audio)


def _for_template(clip: Clip, job: Job) -> Any:
    """Return a decoded clip as a template takes it: a PIL image, an array of audio samples, or the clip itself."""
    if job.kind == "image":
        return Image.fromarray(np.asarray(clip.frames))
    if job.kind != "audio":
        return clip
    samples = np.asarray(clip.audio).view(_Samples)
    samples.rate = job.options["rate"]
    return samples


@patch("transformers:SequenceFeatureExtractor._truncate", "transformers 5.12, 5.19", "ms-swift refuses such a row")
def whole_audio(target: str) -> None:
    """A feature extractor silently drops the audio beyond its window."""

    @wrap(target)
    def _truncate(
        original: Original, extractor: "SequenceFeatureExtractor", features: "BatchFeature", **options: object
    ) -> Any:
        name = extractor.model_input_names[0]
        samples = features[name]
        kept = original(extractor, features, **options)
        audio_window.require_fit(samples, len(kept[name]), extractor.sampling_rate)
        return kept

    @wrap(f"{_TEMPLATE}._encode_truncated")
    def _encode(original: Original, template: "Template", inputs: "StdTemplateInputs") -> Any:
        extractor = getattr(template.processor, "feature_extractor", None)
        untouched = deepcopy(inputs) if extractor and template.mode == "vllm" else None
        with audio_window.encoding_a_row():
            encoded = original(template, inputs)
        # Raw audio goes to vLLM's own processor, which would cut it out of sight. The trainer's encoding tells.
        if untouched and any(_may_be_cut(audio, extractor) for audio in encoded.get("audios", ())):
            untruncated(template)._encode_truncated(untouched)
        return encoded


def _may_be_cut(audio: np.ndarray | tuple[np.ndarray, int], extractor: "SequenceFeatureExtractor") -> bool:
    samples, rate = audio if isinstance(audio, tuple) else (audio, None)
    return len(samples) / (rate or extractor.sampling_rate) > getattr(extractor, "chunk_length", 0)


@wrapping(f"{_TEMPLATE}._encode_truncated", "ms-swift 4.6", "a group is encoded once")
def one_processor_pass(original: Original, template: "Template", inputs: "StdTemplateInputs") -> Any:
    """The processor runs on the same media once for each sample of a group."""
    if not spec_of(template).reads_media:
        return original(template, inputs)
    clone = copy(template)  # the processor that ms-swift saves and hands to others stays as it is
    clone.processor = _CachedProcessor(template)
    return original(clone, inputs)


class _CachedProcessor:
    """A proxy for a template's processor, or for one `part` of it, that caches the results of recent calls."""

    def __init__(self, template: "Template", part: str = "") -> None:
        self._template, self._part = template, part
        self._called = getattr(template.processor, part) if part else template.processor

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._called, name)
        return _CachedProcessor(self._template, name) if name in _PARTS else found

    def __call__(self, *args: object, **kwargs: object) -> Any:
        memo = _processed.setdefault(self._template.processor, Memo(_bytes_of))
        as_bytes, key = spec_of(self._template).packs_media, self._part + _digest([args, kwargs])
        outputs = memo.get(key, lambda: self._called(*args, **kwargs | (pixels.AS_BYTES if as_bytes else {})))
        if as_bytes and not getattr(self._template, "wants_bytes", False) and pixels.PARTS.keys() & outputs.keys():
            return type(outputs)(dict(outputs) | memo.get(f"{key} normalised", lambda: self._normalised(outputs)))
        return type(outputs)(dict(outputs))  # a copy, since the template pops from it

    def _normalised(self, outputs: "BatchFeature") -> dict[str, torch.Tensor]:
        return {
            name: pixels.normalised(outputs[name], pixels.statistics(getattr(self._template.processor, part)))
            for name, part in pixels.PARTS.items()
            if name in outputs
        }


def _bytes_of(outputs: "BatchFeature") -> int:
    return sum(getattr(value, "nbytes", 0) for value in outputs.values())


def _digest(arguments: object) -> str:
    leaves, structure = tree_flatten(arguments)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        array = np.ascontiguousarray(leaf if isinstance(leaf, Image.Image | np.ndarray | torch.Tensor) else repr(leaf))
        digest.update(f"{array.shape}{array.dtype}".encode())
        digest.update(array.data)
    return digest.hexdigest()
