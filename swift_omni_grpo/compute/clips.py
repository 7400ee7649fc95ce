"""Finds the distinct images, videos and audio clips among encoded samples, by comparing their values."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

_VISUAL = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
_SAMPLED_VALUES = 64


@dataclass(eq=False)
class Clip:
    """One image, video or audio clip, in the form that a tower takes."""

    values: torch.Tensor  # patches x pixels, or mel bins x frames
    shape: tuple[int, ...]  # the grid of patches, or the number of frames
    features: dict[Hashable, Any] = field(default_factory=dict)  # by the weights that made them
    row: dict[str, Any] = field(default_factory=dict)  # an encoded row that has it, where a clip is all of a row's


@dataclass(frozen=True)
class Media:
    """The clips of one sample. Two instances are equal when they give the model the same input."""

    images: tuple[Clip, ...] = ()
    videos: tuple[Clip, ...] = ()
    audios: tuple[Clip, ...] = ()
    seconds_per_grid: tuple[float, ...] = ()

    def split(self, placeholders: Mapping[str, int], tokens: Callable[[Clip], int]) -> tuple["Media", "Media"]:
        """Return the clips that fill a row's first `placeholders` of each kind, and the rest."""
        images, videos, audios = (
            bisect.bisect(list(itertools.accumulate(map(tokens, clips))), placeholders.get(kind, 0))
            for kind, clips in (("image", self.images), ("video", self.videos), ("audio", self.audios))
        )
        return (
            Media(self.images[:images], self.videos[:videos], self.audios[:audios], self.seconds_per_grid[:videos]),
            Media(self.images[images:], self.videos[videos:], self.audios[audios:], self.seconds_per_grid[videos:]),
        )


def model_inputs(media: Sequence[Media], device: torch.device, *, with_values: bool) -> dict[str, torch.Tensor]:
    """Return the inputs that give a Qwen model these clips in order. Without their values, those tensors are empty."""
    inputs, kept = {}, slice(None if with_values else 0)
    for kind, (name, grid) in zip(("images", "videos"), _VISUAL.items(), strict=True):
        if clips := [clip for item in media for clip in getattr(item, kind)]:
            inputs[name] = torch.cat([clip.values[kept] for clip in clips])
            inputs[grid] = torch.tensor([clip.shape for clip in clips])
    if mels := [clip.values[kept] for item in media for clip in item.audios]:
        frames = torch.tensor([mel.shape[1] for mel in mels])
        width = int(frames.max())
        inputs["input_features"] = torch.stack([pad(mel, (0, width - mel.shape[1])) for mel in mels])
        inputs["feature_attention_mask"] = (torch.arange(width) < frames[:, None]).long()
    return {name: value.to(device) for name, value in inputs.items()}


class ClipPool:
    """Deduplicates the clips of one rollout. They are freed together with that rollout's batches."""

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[Clip]] = defaultdict(list)

    def media_of(self, encoded: Mapping[str, Any]) -> Media:
        """Return an encoded sample's clips, reusing the `Clip` of any equal one that was seen before."""
        images, videos = (self._visual_clips(encoded.get(name), encoded.get(grid)) for name, grid in _VISUAL.items())
        audios: tuple[Clip, ...] = ()
        if encoded.get("input_features") is not None:
            lengths = encoded["feature_attention_mask"].sum(1).tolist()
            # A copy, because Qwen2.5-Omni pads every audio clip to five minutes.
            audios = tuple(
                self._clip(mel[:, :frames].contiguous(), (frames,))
                for mel, frames in zip(encoded["input_features"], lengths, strict=True)
            )
        timing = encoded.get("video_second_per_grid", encoded.get("second_per_grid_ts"))
        return Media(images, videos, audios, () if timing is None else tuple(map(float, timing)))

    def _visual_clips(self, patches: torch.Tensor | None, grids: Any) -> tuple[Clip, ...]:
        if patches is None:
            return ()
        pieces = patches.split(grids.prod(1).tolist())
        return tuple(self._clip(piece, tuple(grid)) for piece, grid in zip(pieces, grids.tolist(), strict=True))

    def _clip(self, values: torch.Tensor, shape: tuple[int, ...], beside: Hashable = None) -> Clip:
        """Return the pool's clip with these values, adding it if it is new.

        A few sampled values select the candidates and a full comparison decides, which is far quicker than hashing.
        """
        flat = values.reshape(-1)
        some = tuple(flat[:: len(flat) // _SAMPLED_VALUES + 1].tolist())
        alike = self._alike[shape, beside, values.shape, values.dtype, some]
        for clip in alike:
            if clip.values.data_ptr() == values.data_ptr() or torch.equal(clip.values, values):
                return clip
        alike.append(Clip(values, shape))
        return alike[-1]

    def without_values(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the sample with empty tensors for its media. Its grids and masks still say what belongs there."""
        result = dict(encoded)
        for name in _VISUAL:
            if (patches := encoded.get(name)) is not None:
                result[name] = patches.new_empty(0, patches.shape[1])
        if (mel := encoded.get("input_features")) is not None:
            result["input_features"] = mel.new_empty(len(mel), 0, mel.shape[2])
        return result
