"""The base spec of the Qwen-Omni families."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.qwen import QwenSpec

if TYPE_CHECKING:
    from swift.template import Template
    from transformers import PreTrainedModel, ProcessorMixin


class OmniSpec(QwenSpec):
    """Describes a Qwen-Omni model, of which only the thinker is trained and served."""

    patches = frozenset({
        "token-counts", "tokenizer-counts", "tokenizer-proxy", "reference-positions", "interleaved-embeddings",
        "whole-positions-in-generate",
    })  # fmt: skip
    media_roles = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
    media_variables = ("USE_AUDIO_IN_VIDEO", "SAMPLING_RATE")
    syncs_every_parameter = True
    vision_utils = "qwen_omni_utils"
    layout_factory = "vllm.model_executor.models.qwen2_5_omni_thinker:create_qwen2_5_omni_thinker_field_factory"
    unserved = frozenset({"talker", "token2wav", "code2wav"})

    def __init__(self) -> None:
        (name,) = self.model_types
        # Where its classes are, for the patches' targets.
        self.processor = f"transformers.models.{name}.processing_{name}:{self.stem}Processor"
        self.modeling = f"transformers.models.{name}.modeling_{name}:{self.stem}"
        self.vllm = f"vllm.model_executor.models.{self.vllm_module}:{self.stem}"

    def core(self, model: "PreTrainedModel") -> Any:
        return getattr(model, "thinker", model)  # which may also come bare

    def language_model(self, model: "PreTrainedModel") -> Any:
        return self.core(model).model

    def towers(self, model: "PreTrainedModel") -> tuple[Any, ...]:
        return self.core(model).visual, self.core(model).audio_tower

    def media_token_ids(self, processor: "ProcessorMixin") -> dict[str, int]:
        spellings = {role: getattr(processor, f"{role}_token") for role in self.media_roles}
        return {role: processor.tokenizer.convert_tokens_to_ids(token) for role, token in spellings.items()}

    def vllm_fields(self, template: "Template", encoded: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        fields = super().vllm_fields(template, encoded)
        if "video_grid_thw" in fields:
            fields["use_audio_in_video"] = torch.tensor(template.use_audio_in_video)
        if "input_features" in encoded:
            lengths = encoded["feature_attention_mask"].sum(-1)
            audios = [mel[:, :length] for mel, length in zip(encoded["input_features"], lengths, strict=True)]
            fields["input_audio_features"] = torch.cat(audios, dim=1)
            fields["audio_feature_lengths"] = lengths
            fields["feature_attention_mask"] = [torch.ones(length) for length in lengths.tolist()]
        return fields

    def checkpoint_name(self, vllm_name: str) -> str:
        return "thinker." + vllm_name.removeprefix("language_model.")

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        return ("vision",)
