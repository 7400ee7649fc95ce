"""Fixes the Omni templates on the transformers side: positions, token interleaving and the audio tower under ZeRO-3."""

import inspect
from typing import TYPE_CHECKING, Any

from transformers.integrations import is_deepspeed_zero3_enabled

from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.models.qwen import whole_positions
from swift_omni_grpo.patches import Original, wrapping
from swift_omni_grpo.utils.overrides import temporarily

if TYPE_CHECKING:
    from swift.template import Template
    from transformers import PreTrainedModel

_TEMPLATE = "swift.template.templates.qwen:Qwen2_5OmniTemplate"
_interleaved: Memo[list[int]] = Memo(len)


@wrapping(f"{_TEMPLATE}.generate", "ms-swift 4.6", "it truncates for both or neither")
def whole_positions_in_generate(
    original: Original, template: "Template", model: "PreTrainedModel", *args: object, **kwargs: object
) -> Any:
    """Positions are truncated for training but not for `generate`, which under DeepSpeed fails at its second token."""
    if not (spec := spec_of(template)).packs_media:
        return original(template, model, *args, **kwargs)
    core = spec.core(template.get_base_model(model))
    reference = core.get_rope_index
    offsets: Any = None

    def get_rope_index(*given: object, **named: object) -> Any:
        nonlocal offsets
        arguments = inspect.signature(reference).bind(*given, **named).arguments
        mask = arguments["attention_mask"]
        # ms-swift's forward for DeepSpeed asks again for each token, since transformers 5 gives no cache_position.
        if arguments["input_ids"].shape[1] < mask.shape[1]:
            return (mask.sum(-1, keepdim=True) - 1 + offsets).expand(3, -1, -1), offsets
        positions, offsets = whole_positions(reference(*given, **named)[0], mask)
        return positions, offsets

    with temporarily(core, get_rope_index=get_rope_index):
        return original(template, model, *args, **kwargs)


@wrapping(f"{_TEMPLATE}._get_new_tokens_use_audio_in_video", "ms-swift 4.6", "a group is encoded once")
def one_interleaving(original: Original, template: "Template", index: int, **inputs: object) -> list[int]:
    """A video's tokens are interleaved with its audio's in a Python loop, again for each sample of a group."""
    values = [value.tolist() if hasattr(value, "tolist") else value for value in inputs.values()]
    timing = template.version, template.position_id_per_seconds, template.seconds_per_chunk
    key = repr((index, values, timing, template.processor.image_processor.merge_size))
    return list(_interleaved.get(key, lambda: original(template, index, **inputs)))


@wrapping(f"{_TEMPLATE}._post_encode", "ms-swift 4.6", "its stand-in pass covers ZeRO-3")
def audio_tower_on_every_rank(
    original: Original, template: "Template", model: "PreTrainedModel", inputs: dict[str, Any]
) -> dict[str, Any]:
    """Under ZeRO-3, a Qwen2.5-Omni rank without audio skips the tower whose weights the others are gathering."""
    result, spec = original(template, model, inputs), spec_of(template)
    lacks_audio = template.is_training and inputs.get("input_features") is None
    if lacks_audio and audio_tower_on_every_rank.applies_to(spec) and is_deepspeed_zero3_enabled():
        core, embeds = spec.core(template.get_base_model(model)), result["inputs_embeds"]
        silence = embeds.new_zeros(1, core.config.audio_config.num_mel_bins, 8)
        features = core.get_audio_features(silence, inputs["input_ids"].new_ones(1, 8))
        result["inputs_embeds"] = embeds + getattr(features, "last_hidden_state", features).mean() * 0
    return result
