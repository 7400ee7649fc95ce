"""Tower reuse for any model whose media become embeddings at placeholder tokens.

The model is given its text alone. The embeddings come from `ModelSpec.features`, once for each distinct set of a row's
images or audios, and are put in their places as the language model is called.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.compute.clips import Clip, ClipPool, Media
from swift_omni_grpo.compute.towers import Tower
from swift_omni_grpo.errors import DataError
from swift_omni_grpo.models import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Collate = Callable[[list[dict[str, Any]]], dict[str, Any]]  # the template's, with its result on the model's device


class RowPool(ClipPool):
    """A clip pool that treats all images of a row as one clip, and all of its audios as another."""

    def __init__(self, spec: ModelSpec, token_ids: Mapping[str, int]) -> None:
        super().__init__()
        self.spec, self.token_ids = spec, token_ids

    def media_of(self, encoded: Mapping[str, Any]) -> Media:
        clips: dict[str, Any] = {}
        for kind in self.spec.kinds:
            if fields := self.spec.media_fields(encoded, kind):
                tokens = encoded["input_ids"].count(self.token_ids[kind])
                values, *others = sorted(fields.values(), key=torch.Tensor.numel, reverse=True)
                clip = self._clip(values, (tokens,), tuple(self._clip(other, ()) for other in others))
                clip.row = clip.row or dict(encoded)
                clips[f"{kind}s"] = (clip,)
        return Media(**clips)

    def without_values(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the sample without its media, but for the grids from which a template makes positions."""
        media = {name for kind in self.spec.kinds for name in self.spec.media_fields(encoded, kind)}
        return {name: value for name, value in encoded.items() if name not in media or "grid" in name}


class Encoder(Tower):
    """A tower that computes the embeddings of one kind of media through `ModelSpec.features`."""

    def __init__(
        self, model: "PreTrainedModel", kind: str, pool: RowPool, collate: Collate, dummy: Media, sharded: bool
    ) -> None:
        """Take the `dummy` media for the passes that only keep the ranks in step."""
        super().__init__(*pool.spec.towers(model), sharded=sharded)
        self._spec, self._body, self._decoder = pool.spec, pool.spec.body(model), pool.spec.language_model(model)
        self._kind, self._kinds, self._token_id, self._collate = kind, (f"{kind}s",), pool.token_ids[kind], collate
        (self._dummy_clip,) = self.clips_in([dummy])

    def merging(self, media: Sequence[Media], input_ids: Any) -> contextlib.AbstractContextManager[object]:
        """Return a context in which the language model gets the embeddings of `media` at their placeholders."""

        def merge(_decoder: torch.nn.Module, args: tuple[object, ...], options: dict[str, Any]) -> Any:
            merged = self._merged(options["inputs_embeds"], input_ids == self._token_id, self.clips_in(media))
            return args, options | {"inputs_embeds": merged}

        return self._decoder.register_forward_pre_hook(merge, with_kwargs=True)

    def _merged(self, embeddings: torch.Tensor, places: torch.Tensor, clips: list[Clip]) -> torch.Tensor:
        """Return `embeddings`, as (rows, tokens, hidden size), with the clips' features where `places` is true."""
        with self._gradients_if_trained():
            # Other ranks may be gathering its weights, or waiting for their gradients.
            is_awaited = self._sharded or (torch.is_grad_enabled() and torch.distributed.is_initialized())
            if not (clips or is_awaited):
                return embeddings
            features = self._features(clips, self._run) if clips else self._run([self._dummy_clip])
        features = features.to(embeddings.device, embeddings.dtype)
        if not clips:
            return embeddings + features[0] * 0
        _require_one_each(int(places.sum()), len(features))
        return embeddings.masked_scatter(places.to(embeddings.device)[..., None], features)

    def _run(self, clips: list[Clip]) -> torch.Tensor:
        fields = self._spec.media_fields(self._collate([clip.row for clip in clips]), self._kind)
        features = self._spec.features(self._body, self._kind, fields)
        _require_one_each(sum(map(self._tokens, clips)), len(features))
        return features

    def _tokens(self, clip: Clip) -> int:
        return clip.shape[0]

    def _dummy(self, like: Clip) -> Clip:
        return self._dummy_clip


class PlaceholderMismatch(DataError):
    """A prompt's placeholders are more or fewer than the embeddings of its media."""

    def __init__(self, message: str, *, too_few: bool = False) -> None:
        super().__init__(message)
        self.too_few = too_few


def _require_one_each(placeholders: int, embeddings: int) -> None:
    if placeholders != embeddings:
        message = f"the text has {placeholders} placeholders for the {embeddings} embeddings of its media"
        raise PlaceholderMismatch(message, too_few=placeholders < embeddings)
