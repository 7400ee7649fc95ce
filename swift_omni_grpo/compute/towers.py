"""Runs a vision or audio tower once for each distinct clip, and caches a frozen tower's features."""

import abc
import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from swift_omni_grpo.compute.clips import Clip, Media
from swift_omni_grpo.models import spec_by_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Forward = Callable[..., Any]
_RATES = ("dropout", "attention_dropout", "activation_dropout")


def has_dropout(module: torch.nn.Module) -> bool:
    """Return whether any part of a module has a dropout rate above zero."""
    for part in module.modules():
        rates = [part.p] if isinstance(part, torch.nn.modules.dropout._DropoutNd) else map(vars(part).get, _RATES)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def is_trained(module: torch.nn.Module) -> bool:
    """Return whether any parameter of a module requires a gradient."""
    return any(parameter.requires_grad for parameter in module.parameters())


class Tower(abc.ABC):
    """Runs a tower on the clips whose features it does not have.

    Each pass of the model is at most one call of the tower. With `sharded` it is exactly one, on a dummy if need be,
    so that all ranks gather the same weights in the same order whatever their clips and cache hits.
    """

    _kinds: tuple[str, ...]  # the fields of `Media` that it encodes, in the order in which the model asks for them

    def __init__(self, module: Any, *, sharded: bool = False, skips_dummies: bool = False) -> None:
        self.module, self._sharded, self._skips_dummies = module, sharded, skips_dummies and not sharded
        self.clips_run = 0
        # The reference pass switches peft's adapters off, so even a frozen one makes two passes differ.
        has_adapters = any(hasattr(part, "base_layer") or hasattr(part, "original_module") for part in module.modules())
        # The name under which features are kept; None once they cannot be.
        self.weights: Hashable | None = None if has_adapters or has_dropout(module) else id(module)

    def clips_in(self, media: Sequence[Media]) -> list[Clip]:
        """Return this tower's clips among `media`, which has an entry for each prompt."""
        return [clip for kind in self._kinds for item in media for clip in getattr(item, kind)]

    def take_clips_run(self) -> int:
        """Return how many clips the tower has computed since the last call."""
        count, self.clips_run = self.clips_run, 0
        return count

    def _gradients_if_trained(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that disables gradients unless the tower is trained.

        Gradient checkpointing makes even a frozen tower's input require gradients, which nothing reads.
        """
        if trained := is_trained(self.module):
            self.weights = None
        return torch.set_grad_enabled(trained and torch.is_grad_enabled())

    def _features(self, uses: list[Clip], run: Callable[[list[Clip]], Any]) -> Any:
        """Return the features of `uses`, concatenated along tokens. Only clips that are not cached go to `run`."""
        known = {clip: clip.features[self.weights] for clip in uses if self.weights in clip.features}
        todo = [clip for clip in dict.fromkeys(uses) if clip not in known]
        if todo:
            leaves, structure = pytree.tree_flatten(run(todo))
            sizes = [self._tokens(clip) for clip in todo]
            pieces = [leaf.split(sizes) if len(leaf) else [leaf] * len(todo) for leaf in leaves]
            for clip, *parts in zip(todo, *pieces, strict=True):
                known[clip] = parts, structure
                if self.weights is not None:
                    clip.features[self.weights] = known[clip]
            self.clips_run += len(todo)
        elif self._sharded:
            run([self._dummy(uses[0])])
        columns = zip(*(known[clip][0] for clip in uses), strict=True)
        return pytree.tree_unflatten([torch.cat(column) for column in columns], known[uses[0]][1])

    @abc.abstractmethod
    def _tokens(self, clip: Clip) -> int: ...

    @abc.abstractmethod
    def _dummy(self, like: Clip) -> Clip: ...


class PackedTower(Tower):
    """A tower that takes all clips as one sequence. The model passes it empty tensors, which stand for the clips."""

    _SHAPES: str  # the argument with one entry for each clip

    def forward(self, original: Forward, clips: deque[Clip], values: torch.Tensor, **options: Any) -> Any:
        """Stand in for the tower's `original` forward pass, and return the features of the next of `clips`."""
        with self._gradients_if_trained():
            if not values.numel():
                uses = [clips.popleft() for _ in options[self._SHAPES]]
                return self._features(uses, lambda todo: self._run(original, todo, values, options))
            # The model has made a dummy input, for a batch without this kind of media.
            if not self._skips_dummies or is_trained(self.module):
                return original(values, **options)
        # Megatron's model multiplies a dummy's features by zero, so only gradients and sharded weights need the pass.
        shapes = options[self._SHAPES].view(len(options[self._SHAPES]), -1).tolist()
        zeros = values.new_zeros(sum(self._tokens(Clip(values, tuple(shape))) for shape in shapes), 1)
        return SimpleNamespace(last_hidden_state=zeros, pooler_output=zeros, deepstack_features=[])

    @abc.abstractmethod
    def _run(self, forward: Forward, clips: list[Clip], like: torch.Tensor, options: dict[str, Any]) -> Any: ...


class VisionTower(PackedTower):
    """A vision tower that takes (patches, pixels) and a (time, height, width) grid for each clip."""

    _kinds, _SHAPES = ("images", "videos"), "grid_thw"

    def _run(self, forward: Forward, clips: list[Clip], like: torch.Tensor, options: dict[str, Any]) -> Any:
        grids = options["grid_thw"].new_tensor([clip.shape for clip in clips])
        output: Any = forward(_joined(clips, like, 0), **options | {"grid_thw": grids})
        if isinstance(output, Mapping):  # the model reads only the merged and the deepstack features, and this is large
            output.last_hidden_state = output.last_hidden_state.new_empty(0)  # type: ignore[attr-defined]
        return output

    def _tokens(self, clip: Clip) -> int:
        return math.prod(clip.shape) // self.module.spatial_merge_size**2

    def _dummy(self, like: Clip) -> Clip:
        side = self.module.spatial_merge_size
        return Clip(like.values[: side * side], (1, side, side))


class AudioTower(PackedTower):
    """An audio tower that takes (mel bins, frames) and the number of frames in each clip."""

    _kinds, _SHAPES = ("audios",), "feature_lens"

    def __init__(self, module: "PreTrainedModel", **options: bool) -> None:
        super().__init__(module, **options)
        module = getattr(module, "_checkpoint_wrapped_module", module)  # FSDP's activation checkpointing
        self._spec = spec_by_class(module)
        if self._sharded and hasattr(module, "conv_chunksize"):  # else a rank with much audio convolves more often
            module.conv_chunksize = sys.maxsize

    def _run(self, forward: Forward, clips: list[Clip], like: torch.Tensor, options: dict[str, Any]) -> Any:
        lengths = {"feature_lens": options["feature_lens"].new_tensor([clip.shape[0] for clip in clips])}
        if options.get("aftercnn_lens") is not None:
            lengths["aftercnn_lens"] = self.module._get_feat_extract_output_lengths(lengths["feature_lens"])[0]
        return forward(_joined(clips, like, 1), **options | lengths)

    def _tokens(self, clip: Clip) -> int:
        return self._spec.audio_tokens(clip.shape[0])

    def _dummy(self, like: Clip) -> Clip:
        return Clip(like.values.new_zeros(len(like.values), 8), (8,))


def _joined(clips: list[Clip], like: torch.Tensor, dimension: int) -> torch.Tensor:
    """Concatenate the clips' values on the device and in the dtype of `like`.

    The result is always a copy: `generate` may have been the first to read a clip, and autograd refuses its tensors.
    """
    return torch.cat([clip.values.to(like.device, like.dtype) for clip in clips], dimension)


class Towers(list[Tower]):
    """The vision tower of one model, and its audio tower if it has one."""

    def __init__(self, vision: "PreTrainedModel", audio: "PreTrainedModel | None" = None, **options: bool) -> None:
        super().__init__([VisionTower(vision, **options), *([AudioTower(audio, **options)] if audio else [])])


def share_features(
    reference: Iterable[Tower], policy: Iterable[Tower], gathered: Callable[..., Any] = contextlib.nullcontext
) -> None:
    """Let a reference model use the policy's features, where the policy's tower is frozen and equal to its own.

    `gathered(parameters)` is a context in which sharded parameters are whole. All ranks then get the same result.
    """

    def equal(first: torch.Tensor, second: torch.Tensor) -> bool:
        with gathered([first]), gathered([second]):
            return first.dtype == second.dtype and torch.equal(first, second.to(first.device))

    for tower, source in zip(reference, policy, strict=True):
        ours, theirs = dict(tower.module.named_parameters()), dict(source.module.named_parameters())
        is_constant = tower.weights is not None and source.weights is not None and not is_trained(source.module)
        if is_constant and ours.keys() == theirs.keys() and all(equal(ours[name], theirs[name]) for name in ours):
            tower.weights = source.weights
