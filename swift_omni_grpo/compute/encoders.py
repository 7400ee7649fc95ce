"""Tower reuse for any model whose media become embeddings at placeholder tokens.

The model is given its text alone. The embeddings come from `ModelSpec.features`, once for each distinct set of a row's
images or audios, and are put in their places as the language model is called.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.compute.clips import Clip, ClipPool, Media
from swift_omni_grpo.compute.towers import Tower, Towers
from swift_omni_grpo.errors import DataError
from swift_omni_grpo.models import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Collate = Callable[[list[dict[str, Any]]], dict[str, Any]]  # the template's, with its result on the model's device
_IN_MEDIA = {"image": "images", "audio": "audios"}


class RowPool(ClipPool):
    """A clip pool that treats all images of a row as one clip, and all of its audios as another."""

    def __init__(self, spec: ModelSpec, token_ids: Mapping[str, int]) -> None:
        super().__init__()
        self._spec, self._token_ids = spec, token_ids

    def media_of(self, encoded: Mapping[str, Any]) -> Media:
        clips: dict[str, Any] = {}
        for kind in self._spec.kinds:
            if fields := self._spec.media_fields(encoded, kind):
                tokens = encoded["input_ids"].count(self._token_ids[kind])
                values, *others = sorted(fields.values(), key=torch.Tensor.numel, reverse=True)
                clip = self._clip(values, (tokens,), tuple(self._clip(other, ()) for other in others))
                clip.row = clip.row or dict(encoded)
                clips[_IN_MEDIA[kind]] = (clip,)
        return Media(**clips)

    def without_values(self, encoded: Mapping[str, Any]) -> dict[str, Any]:
        """Return the sample without its media, but for the grids from which a template makes positions."""
        media = {name for kind in self._spec.kinds for name in self._spec.media_fields(encoded, kind)}
        return {name: value for name, value in encoded.items() if name not in media or "grid" in name}


class Encoder(Tower):
    """A tower that computes the embeddings of one kind of media through `ModelSpec.features`."""

    def __init__(
        self, module: torch.nn.Module, run: Callable[[list[Clip]], torch.Tensor], dummy: Clip, sharded: bool
    ) -> None:
        super().__init__(module, sharded=sharded)
        self._run, self._dummy_clip = run, dummy

    def merged(self, embeddings: torch.Tensor, places: torch.Tensor, clips: list[Clip]) -> torch.Tensor:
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

    def _tokens(self, clip: Clip) -> int:
        return clip.shape[0]

    def _dummy(self, like: Clip) -> Clip:
        return self._dummy_clip


class Encoders(Towers):
    """The encoders of one model, one for each kind of media in its spec."""

    def __init__(
        self,
        model: "PreTrainedModel",
        spec: ModelSpec,
        token_ids: Mapping[str, int],
        collate: Collate,
        dummy: Media,
        sharded: bool,
    ) -> None:
        """Build the encoders. `dummy` has a clip of each kind, for passes that only keep the ranks in step."""
        self._decoder, self._token_ids = spec.language_model(model), token_ids
        body, (module,) = spec.body(model), spec.towers(model)

        def encoder(kind: str) -> Encoder:
            def run(clips: list[Clip]) -> torch.Tensor:
                features = spec.features(body, kind, spec.media_fields(collate([dict(c.row) for c in clips]), kind))
                _require_one_each(sum(clip.shape[0] for clip in clips), len(features))
                return features

            return Encoder(module, run, getattr(dummy, _IN_MEDIA[kind])[0], sharded)

        self._encoders = {kind: encoder(kind) for kind in spec.kinds}

    def __iter__(self) -> Iterator[Tower]:
        return iter(self._encoders.values())

    @contextlib.contextmanager
    def reading(self, media: Sequence[Media], input_ids: Any = None) -> Iterator[None]:
        def merge(decoder: torch.nn.Module, arguments: tuple[object, ...], options: dict[str, Any]) -> Any:
            embeddings = options["inputs_embeds"]
            for kind, encoder in self._encoders.items():
                clips = [clip for item in media for clip in getattr(item, _IN_MEDIA[kind])]
                embeddings = encoder.merged(embeddings, input_ids == self._token_ids[kind], clips)
            return arguments, options | {"inputs_embeds": embeddings}

        with self._decoder.register_forward_pre_hook(merge, with_kwargs=True):
            yield


class PlaceholderMismatch(DataError):
    """A prompt's placeholders are more or fewer than the embeddings of its media."""

    def __init__(self, message: str, *, too_few: bool = False) -> None:
        super().__init__(message)
        self.too_few = too_few


def _require_one_each(placeholders: int, embeddings: int) -> None:
    if placeholders != embeddings:
        message = f"the text has {placeholders} placeholders for the {embeddings} embeddings of its media"
        raise PlaceholderMismatch(message, too_few=placeholders < embeddings)
