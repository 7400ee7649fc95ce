"""Fixes the Omni templates on the transformers side: positions, token interleaving and the audio tower under ZeRO-3."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.models.positions import whole_positions
from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import resolve, wrap

if TYPE_CHECKING:
    from swift.template import Template
    from transformers import PreTrainedModel

_TEMPLATE = "swift.template.templates.qwen:Qwen2_5OmniTemplate"


@patch(f"{_TEMPLATE}.generate", "ms-swift 4.6", "it truncates for both or neither")
def whole_positions_in_generate(target: str) -> None:
    """Positions are truncated for training but not for `generate`, which under DeepSpeed fails at its second token."""

    @wrap(target)
    def _(
        original: Callable[..., Any], template: "Template", model: "PreTrainedModel", *args: object, **kwargs: object
    ) -> Any:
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


@patch(f"{_TEMPLATE}._get_new_tokens_use_audio_in_video", "ms-swift 4.6", "a group is encoded once")
def one_interleaving(target: str) -> None:
    """A video's tokens are interleaved with its audio's in a Python loop, again for each sample of a group."""
    memo: Memo[list[int]] = Memo(len)

    @wrap(target)
    def _(original: Callable[..., list[int]], template: "Template", index: int, **inputs: object) -> list[int]:
        values = [value.tolist() if hasattr(value, "tolist") else value for value in inputs.values()]
        pace = template.version, template.position_id_per_seconds, template.seconds_per_chunk
        key = repr((index, values, pace, template.processor.image_processor.merge_size))
        return list(memo.get(key, lambda: original(template, index, **inputs)))


@patch(f"{_TEMPLATE}._post_encode", "ms-swift 4.6", "its stand-in pass covers ZeRO-3")
def audio_tower_on_every_rank(target: str) -> None:
    """Under ZeRO-3, a Qwen2.5-Omni rank without audio skips the tower whose weights the others are gathering."""
    is_zero3 = resolve("transformers.integrations:is_deepspeed_zero3_enabled")

    @wrap(target)
    def _(
        original: Callable[..., dict[str, Any]], template: "Template", model: "PreTrainedModel", inputs: dict[str, Any]
    ) -> dict[str, Any]:
        result, spec = original(template, model, inputs), spec_of(template)
        silent = template.is_training and inputs.get("input_features") is None
        if silent and audio_tower_on_every_rank.applies_to(spec) and is_zero3():
            core, embeds = spec.core(template.get_base_model(model)), result["inputs_embeds"]
            silence = embeds.new_zeros(1, core.config.audio_config.num_mel_bins, 8)
            features = core.get_audio_features(silence, inputs["input_ids"].new_ones(1, 8))
            result["inputs_embeds"] = embeds + getattr(features, "last_hidden_state", features).mean() * 0
        return result
