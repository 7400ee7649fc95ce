"""Fixes the M-RoPE positions and the order of media embeddings in the models inside vLLM's workers."""

import functools
import inspect
import json
from typing import Any

import torch

from swift_omni_grpo.models import spec_by_class
from swift_omni_grpo.models.omni import OmniSpec
from swift_omni_grpo.models.qwen import whole_positions
from swift_omni_grpo.patches import Original, patch
from swift_omni_grpo.utils.upstream import replace, resolve, wrap

_MODEL = "{spec.vllm}ThinkerForConditionalGeneration"
_VL = "vllm.model_executor.models.qwen2_5_vl:Qwen2_5_VLForConditionalGeneration"
_MERGE = "vllm.model_executor.models.qwen2_5_omni_thinker:merge_interleaved_embeddings"
_FIELDS = ("image_grid_thw", "video_grid_thw", "use_audio_in_video", "audio_feature_lengths", "second_per_grid_ts")


@patch(f"{_MODEL}.get_mrope_input_positions", "vLLM 0.23, 0.32", "the two agree", "vllm-project/vllm#47788")
def reference_positions(target: str) -> None:
    """M-RoPE positions are not transformers': for video with audio, and in 0.23 for any Qwen3-Omni image.

    The patch replaces the computation rather than adjusting it, so it cannot overshoot where vLLM is right.
    """
    replace(target, _get_mrope_input_positions)


@patch(f"{_VL}.get_mrope_input_positions", "vLLM 0.23 with transformers 5.12", "the two agree")
def video_positions(target: str) -> None:
    """A Qwen2.5-VL video's M-RoPE positions, and those of the text after it, are not transformers'."""
    replace(target, _get_mrope_input_positions)


def _get_mrope_input_positions(model: torch.nn.Module, input_tokens: list[int], mm_features: list[Any]) -> Any:
    """Return a prompt's positions as (3, tokens), and the offset of the tokens that follow it."""
    items = [feature.data for feature in sorted(mm_features, key=lambda feature: feature.mm_position.offset)]
    columns = [[item[name].data.tolist() for item in items if name in item] for name in _FIELDS]
    positions, offset = _positions(model, tuple(input_tokens), json.dumps(columns))
    return positions[:, 0].clone(), int(offset)


@functools.lru_cache(maxsize=16)  # each sample of a group asks
def _positions(model: Any, tokens: tuple[int, ...], columns: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `whole_positions` by transformers' code. `columns` holds the media's `_FIELDS`, in JSON to be hashable."""
    images, videos, with_audio, lengths, seconds = (torch.tensor(one) if one else None for one in json.loads(columns))
    ids, spec, config = torch.tensor([tokens]), spec_by_class(model), model.config
    mask = torch.ones_like(ids)
    if isinstance(spec, OmniSpec):
        thinker = _without_weights(f"{spec.modeling}PreTrainedModelForConditionalGeneration", config)
        has_audio = with_audio is not None and bool(with_audio.any())
        positions, _ = thinker.get_rope_index(ids, images, videos, mask, has_audio, lengths, seconds)
    else:
        body = _without_weights("transformers:Qwen2_5_VLModel", config)
        kinds = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
        positions, _ = body.get_rope_index(
            ids, kinds, image_grid_thw=images, video_grid_thw=videos, second_per_grid_ts=seconds
        )
    return whole_positions(positions, mask)


def _without_weights(path: str, config: Any) -> Any:
    """Return an instance of transformers' class at `path` that has only what its `get_rope_index` needs."""
    model = object.__new__(resolve(path))
    torch.nn.Module.__init__(model)  # the class's own would change the config's attention settings
    model.config, model.spatial_merge_size = config, config.vision_config.spatial_merge_size
    return model


@patch(_MODEL, "vLLM 0.23, 0.32", "it always merges by modality", "vllm-project/vllm#46213")
def interleaved_embeddings(model: str) -> None:
    """vLLM guesses from the tokens whether video and audio interleave, and then puts one in the other's place.

    0.23 guesses wrong for any two such prompts in a batch. 0.32 still does for a chunk that begins in the audio, as the
    prefix cache makes them.
    """
    by_modality = "num_video" not in inspect.signature(resolve(_MERGE)).parameters
    guess = f"{model.partition(':')[0]}:check_interleaved_audio_video"
    replace(guess, lambda is_video, is_audio, videos, audios: by_modality and bool(videos and audios))
    if not by_modality:
        wrap(f"{model}._process_audio_input")(_mark_audio)
        wrap(f"{model}.embed_input_ids")(_embed_in_prompt_order)


def _mark_audio(
    original: Original, model: torch.nn.Module, *args: object, **kwargs: object
) -> tuple[torch.Tensor, ...]:
    """Return the audio embeddings as (tokens, hidden + 1), where the spare column marks them as audio.

    Unlike an attribute, a column survives the encoder cache's slicing.
    """
    return tuple(torch.nn.functional.pad(embedding, (0, 1)) for embedding in original(model, *args, **kwargs))


def _embed_in_prompt_order(
    original: Original,
    model: Any,
    input_ids: torch.Tensor,
    multimodal_embeddings: Any = None,
    *,
    is_multimodal: Any = None,
) -> torch.Tensor:
    """Embed a batch, after reordering the marked audio embeddings and the visual ones to match its placeholders."""
    width = model.config.text_config.hidden_size
    audios = [embedding[:, :width] for embedding in multimodal_embeddings or () if embedding.shape[-1] == width + 1]
    if audios:
        visual = [embedding for embedding in multimodal_embeddings if embedding.shape[-1] != width + 1]
        is_audio = (input_ids.cpu() == model.config.audio_token_id)[is_multimodal.cpu()]
        kinds, lengths = is_audio.unique_consecutive(return_counts=True)
        runs = {
            kind: iter(torch.cat(embeddings).split(lengths[kinds == kind].tolist()))
            for kind, embeddings in ((True, audios), (False, visual))
            if embeddings
        }
        multimodal_embeddings = [next(runs[kind]) for kind in kinds.tolist()]
    return original(model, input_ids, multimodal_embeddings, is_multimodal=is_multimodal)
