"""The spec of Qwen2-Audio, whose model has no `get_audio_features`. Its template is in patches/families/."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Qwen2Audio(ModelSpec):
    title, model_types = "Qwen2-Audio", ("qwen2_audio",)
    media_roles = ("audio",)
    media_variables = ("SAMPLING_RATE",)
    fits_vllm = True

    def features(self, body: "PreTrainedModel", kind: str, fields: dict[str, Any]) -> Any:
        import torch
        from transformers.masking_utils import create_bidirectional_mask

        tower, mel = body.audio_tower, fields["input_features"]
        frames, tokens = tower._get_feat_extract_output_lengths(fields["feature_attention_mask"].sum(1))
        places = torch.arange(tower.config.max_source_positions, device=mel.device)
        like = mel.new_zeros(len(mel), len(places), 1, dtype=tower.dtype)
        mask = create_bidirectional_mask(tower.config, like, places < frames[:, None])
        states = body.multi_modal_projector(tower(mel, attention_mask=mask).last_hidden_state)
        return states[places[: states.shape[1]] < tokens[:, None]]
