"""Runs a vision or audio tower once for each distinct clip, and caches a frozen tower's features."""

import abc
import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from swift_omni_grpo.compute.clips import Clip, Media
from swift_omni_grpo.models import spec_by_class

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_RATES = ("dropout", "attention_dropout", "activation_dropout")


def has_dropout(module: torch.nn.Module) -> bool:
    for part in module.modules():
        rates = [part.p] if isinstance(part, torch.nn.modules.dropout._DropoutNd) else map(vars(part).get, _RATES)
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            return True
    return False


def has_adapters(module: torch.nn.Module) -> bool:
    """Return whether a module has peft adapters.

    The reference pass switches them off, so even a frozen adapter makes two passes differ.
    """
    return any(hasattr(part, "base_layer") or hasattr(part, "original_module") for part in module.modules())


def is_trained(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def equal_weights(
    first: torch.nn.Module, second: torch.nn.Module, whole: Callable[[Any], Any] = contextlib.nullcontext
) -> bool:
    """Return whether two modules have equal parameters. `whole(parameter)` is a context that gathers a sharded one."""

    def equal(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        with whole(ours), whole(theirs):
            return ours.dtype == theirs.dtype and torch.equal(ours, theirs.to(ours.device))

    ours, theirs = dict(first.named_parameters()), dict(second.named_parameters())
    return ours.keys() == theirs.keys() and all(equal(ours[name], theirs[name]) for name in ours)


class Tower(abc.ABC):
    """Runs a tower on the clips whose features it does not have.

    Each pass of the model is at most one call of the tower. With `sharded` it is exactly one, on a dummy if need be,
    so that all ranks gather the same weights in the same order whatever their clips and cache hits.
    """

    def __init__(self, module: Any, *, sharded: bool = False, skips_dummies: bool = False) -> None:
        self.module, self._sharded, self._skips_dummies = module, sharded, skips_dummies and not sharded
        self.clips_run = 0
        # The name under which features are kept; None once they cannot be.
        self.weights: Hashable | None = None if has_adapters(module) or has_dropout(module) else id(module)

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
            leaves, structure = pytree.tree_flatten(self._trimmed(run(todo)))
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

    def _trimmed(self, output: Any) -> Any:
        return output


class PackedTower(Tower):
    """Wraps a tower that takes all clips as one sequence, and supplies the clips when the model passes none."""

    _SHAPES: str  # the argument with one entry for each clip

    def __init__(self, module: "PreTrainedModel", **options: bool) -> None:
        super().__init__(module, **options)
        self._keyword = f"clips_{id(self)}"  # its own, should another instance wrap the same module
        self._original, module.forward = module.forward, self._forward  # a hook could not skip the tower

    def reading(self, clips: Sequence[Clip]) -> contextlib.AbstractContextManager[object]:
        """Return a context that serves the features of `clips`, which are in the order that the model asks for them."""
        added = {self._keyword: deque(clips)}
        return self.module.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | added), with_kwargs=True)

    def _forward(self, *args: torch.Tensor, **options: Any) -> Any:
        """Run the tower as it is, unless `reading` has added clips to the call."""
        if self._keyword not in options:
            return self._original(*args, **options)
        (values,), queue = args, options.pop(self._keyword)
        with self._gradients_if_trained():
            if values.numel():  # upstream's own dummy, for a batch without this kind of media
                needed = not self._skips_dummies or is_trained(self.module)
                return self._original(values, **options) if needed else self._no_features(values, options)
            uses = [queue.popleft() for _ in options[self._SHAPES]]
            return self._features(uses, lambda todo: self._original(**self._arguments(todo, values, options)))

    def _no_features(self, values: torch.Tensor, options: Mapping[str, Any]) -> Any:
        """Return zeros for a dummy input, without running the tower.

        Megatron's model multiplies a dummy's features by zero, so only gradients and sharded weights need the pass.
        """
        shapes = options[self._SHAPES].view(len(options[self._SHAPES]), -1).tolist()
        zeros = values.new_zeros(sum(self._tokens(Clip(values, tuple(shape))) for shape in shapes), 1)
        return SimpleNamespace(last_hidden_state=zeros, pooler_output=zeros, deepstack_features=[])

    @abc.abstractmethod
    def _arguments(self, clips: list[Clip], like: torch.Tensor, options: Mapping[str, Any]) -> dict[str, Any]: ...


class VisionTower(PackedTower):
    """A vision tower that takes (patches, pixels) and a (time, height, width) grid for each clip."""

    _SHAPES = "grid_thw"

    def _arguments(self, clips: list[Clip], like: torch.Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
        grids = options["grid_thw"].new_tensor([clip.shape for clip in clips])
        return {**options, "hidden_states": _joined(clips, like, 0), "grid_thw": grids}

    def _tokens(self, clip: Clip) -> int:
        return math.prod(clip.shape) // self.module.spatial_merge_size**2

    def _dummy(self, like: Clip) -> Clip:
        side = self.module.spatial_merge_size
        return Clip(like.values[: side * side], (1, side, side))

    def _trimmed(self, output: Any) -> Any:
        """Drop the large features from before the merger. The model reads only the merged and deepstack ones."""
        if isinstance(output, Mapping):
            output.last_hidden_state = output.last_hidden_state.new_empty(0)  # type: ignore[attr-defined]
        return output


class AudioTower(PackedTower):
    """An audio tower that takes (mel bins, frames) and the number of frames in each clip."""

    _SHAPES = "feature_lens"

    def __init__(self, module: "PreTrainedModel", **options: bool) -> None:
        super().__init__(module, **options)
        module = getattr(module, "_checkpoint_wrapped_module", module)  # FSDP's activation checkpointing
        self._spec = spec_by_class(module)
        if self._sharded and hasattr(module, "conv_chunksize"):  # else a rank with much audio convolves more often
            module.conv_chunksize = sys.maxsize

    def _arguments(self, clips: list[Clip], like: torch.Tensor, options: Mapping[str, Any]) -> dict[str, Any]:
        frames = options["feature_lens"].new_tensor([clip.shape[0] for clip in clips])
        arguments = {**options, "input_features": _joined(clips, like, 1), "feature_lens": frames}
        if options.get("aftercnn_lens") is not None:
            arguments["aftercnn_lens"] = self.module._get_feat_extract_output_lengths(frames)[0]
        return arguments

    def _tokens(self, clip: Clip) -> int:
        return self._spec.audio_tokens(clip.shape[0])

    def _dummy(self, like: Clip) -> Clip:
        return Clip(like.values.new_zeros(len(like.values), 8), (8,))


def _joined(clips: list[Clip], like: torch.Tensor, dimension: int) -> torch.Tensor:
    """Concatenate the clips' values on the device and in the dtype of `like`.

    The result is always a copy: `generate` may have been the first to read a clip, and autograd refuses its tensors.
    """
    return torch.cat([clip.values.to(like.device, like.dtype) for clip in clips], dimension)


class Towers:
    """The vision tower of one model, and its audio tower if it has one."""

    def __init__(self, vision: "PreTrainedModel", audio: "PreTrainedModel | None" = None, **options: bool) -> None:
        self.vision, self.audio = VisionTower(vision, **options), audio and AudioTower(audio, **options)

    def __iter__(self) -> Iterator[Tower]:
        return filter(None, (self.vision, self.audio))

    def borrow_from(self, policy: "Towers", same_weights: Callable[[Any, Any], bool]) -> None:
        """Let a reference model use the policy's features, where the policy's tower is frozen and equal to its own."""
        for mine, theirs in zip(self, policy, strict=True):
            constant = mine.weights is not None and theirs.weights is not None and not is_trained(theirs.module)
            if constant and same_weights(mine.module, theirs.module):
                mine.weights = theirs.weights

    def take_clips_run(self) -> int:
        """Return how many clips the towers have computed since the last call."""
        count = sum(tower.clips_run for tower in self)
        for tower in self:
            tower.clips_run = 0
        return count

    @contextlib.contextmanager
    def reading(self, media: Sequence[Media], input_ids: torch.Tensor | None = None) -> Iterator[None]:
        """Give a forward pass within the context the features of `media`, which has an entry for each prompt."""
        visual = [clip for item in media for clip in item.images] + [clip for item in media for clip in item.videos]
        audios = [clip for item in media for clip in item.audios]
        with self.vision.reading(visual), self.audio.reading(audios) if self.audio else contextlib.nullcontext():
            yield
