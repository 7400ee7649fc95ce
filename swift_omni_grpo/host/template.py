"""Mends the Omni templates on transformers' side."""

import inspect
from typing import Any

from swift_omni_grpo.host.families import QWEN2_5, family_of
from swift_omni_grpo.host.positions import whole_positions
from swift_omni_grpo.media.memo import Memo
from swift_omni_grpo.utils.host import patch, seam, wrap

_TEMPLATE = "swift.template.templates.qwen:Qwen2_5OmniTemplate"


@patch
def whole_positions_in_generate() -> None:
    """ms-swift 4.6 truncates positions for training but not for `generate`. Can go when it does both or neither."""

    @wrap(f"{_TEMPLATE}.generate")
    def _(original: Any, template: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if family_of(template) is None:
            return original(template, model, *args, **kwargs)
        thinker = template.get_base_model(model).thinker
        reference = thinker.get_rope_index
        offsets: Any = None

        def get_rope_index(*given: Any, **named: Any) -> Any:
            nonlocal offsets
            arguments = inspect.signature(reference).bind(*given, **named).arguments
            mask = arguments["attention_mask"]
            # ms-swift's forward for DeepSpeed asks again for each token, since transformers 5 gives no cache_position.
            if arguments["input_ids"].shape[1] < mask.shape[1]:
                return (mask.sum(-1, keepdim=True) - 1 + offsets).expand(3, -1, -1), offsets
            positions, offsets = whole_positions(reference(*given, **named)[0], mask)
            return positions, offsets

        thinker.get_rope_index = get_rope_index
        try:
            return original(template, model, *args, **kwargs)
        finally:
            del thinker.get_rope_index


@patch
def one_interleaving() -> None:
    """ms-swift 4.6 merges a video's tokens with its sound's in a Python loop, again for each sample of a group."""
    memo: Memo[list[int]] = Memo(len)

    @wrap(f"{_TEMPLATE}._get_new_tokens_use_audio_in_video")
    def _(original: Any, template: Any, index: int, **inputs: Any) -> list[int]:
        values = [value.tolist() if hasattr(value, "tolist") else value for value in inputs.values()]
        pace = template.version, template.position_id_per_seconds, template.seconds_per_chunk
        key = repr((index, values, pace, template.processor.image_processor.merge_size))
        return list(memo.get(key, lambda: original(template, index, **inputs)))


@patch
def audio_tower_on_every_rank() -> None:
    """Under ZeRO-3, a Qwen2.5-Omni rank without sound skips the tower whose weights the others are gathering.

    ms-swift 4.6 has such a stand-in pass for the other stages only. Can go when it has one for ZeRO-3.
    """
    is_zero3 = seam("transformers.integrations:is_deepspeed_zero3_enabled")

    @wrap(f"{_TEMPLATE}._post_encode")
    def _(original: Any, template: Any, model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        result = original(template, model, inputs)
        if (
            template.is_training
            and family_of(template) is QWEN2_5
            and inputs.get("input_features") is None
            and is_zero3()
        ):
            thinker, embeds = template.get_base_model(model).thinker, result["inputs_embeds"]
            silence = embeds.new_zeros(1, thinker.config.audio_config.num_mel_bins, 8)
            heard = thinker.get_audio_features(silence, inputs["input_ids"].new_ones(1, 8))
            result["inputs_embeds"] = embeds + getattr(heard, "last_hidden_state", heard).mean() * 0
        return result
