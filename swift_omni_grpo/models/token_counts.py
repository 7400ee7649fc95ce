"""Counts the placeholder tokens that an Omni processor makes for media of a given size, without processing any."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.processing_utils import MultiModalData, ProcessorMixin

from swift_omni_grpo.models import spec_by_class


def count_tokens(
    processor: ProcessorMixin,
    image_sizes: Sequence[Sequence[int]] | None = None,
    video_sizes: Sequence[Sequence[int]] | None = None,
    audio_lengths: Sequence[int] | None = None,
    **kwargs: Any,
) -> MultiModalData:
    """Return the token counts of media, as transformers' `_get_num_multimodal_tokens`, for both Omni processors.

    Sizes are (height, width) for images, (frames, height, width) for videos, and samples for audio.
    `kwargs` are those of a call to the processor.
    """
    options = _call_options(processor, kwargs)
    counts: dict[str, list[int]] = {}
    if image_sizes is not None:
        images = processor.image_processor
        grids = [_patches(images, height, width, options["images_kwargs"]) for height, width in image_sizes]
        counts["num_image_patches"] = grids
        counts["num_image_tokens"] = [patches // images.merge_size**2 for patches in grids]
    if video_sizes is not None:
        videos = processor.video_processor
        counts["num_video_tokens"] = [
            math.ceil(frames / videos.temporal_patch_size)
            * _patches(videos, height, width, options["videos_kwargs"])
            // videos.merge_size**2
            for frames, height, width in video_sizes
        ]
    if audio_lengths is not None:
        counts["num_audio_tokens"] = _audio_tokens(processor, audio_lengths, options["audio_kwargs"])
    return MultiModalData(**counts)


def audio_window(processor: ProcessorMixin) -> int | None:
    """Return the number of samples at which an Omni processor cuts audio, or None if it takes any length."""
    options = _call_options(processor, {})["audio_kwargs"]
    window = options.get("max_length") or processor.feature_extractor.n_samples
    return window if options.get("truncation", True) else None


def _call_options(processor: ProcessorMixin, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    own = next(cls for cls in type(processor).__mro__ if cls.__module__.startswith("transformers.models."))
    schema = getattr(sys.modules[own.__module__], f"{own.__name__}Kwargs")
    return processor._merge_kwargs(schema, **kwargs)


def _patches(part: Any, height: int, width: int, options: Mapping[str, Any]) -> int:
    patch = options.get("patch_size") or part.patch_size
    resize = options.get("do_resize")
    if part.do_resize if resize is None else resize:
        size = options.get("size") or part.size
        least, most = size["shortest_edge"], size["longest_edge"]
        if options.get("min_pixels") is not None and options.get("max_pixels") is not None:
            least, most = options["min_pixels"], options["max_pixels"]
        height, width = smart_resize(height, width, patch * part.merge_size, least, most)
    return (height // patch) * (width // patch)


def _audio_tokens(processor: ProcessorMixin, lengths: Sequence[int], options: Mapping[str, Any]) -> list[int]:
    extractor = processor.feature_extractor
    window = options.get("max_length") or extractor.n_samples
    if options.get("truncation", True):
        lengths = [min(length, window) for length in lengths]
    padded = max([*lengths, window if options.get("padding") == "max_length" else 0])
    # A last partial hop makes a frame only where padding completes it.
    frames = [min(math.ceil(length / extractor.hop_length), padded // extractor.hop_length) for length in lengths]
    return [spec_by_class(processor).audio_tokens(count) for count in frames]
