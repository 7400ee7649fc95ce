"""The two Omni families, as each host names them, and the little that is known of Qwen3.5."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    title: str
    model_type: str  # ms-swift's, and transformers' folder
    stem: str  # how transformers' and vLLM's class names begin
    template: str
    vllm_module: str
    first_vllm: str  # the first vLLM with a native class

    def transformers(self, kind: str, suffix: str) -> str:
        return f"transformers.models.{self.model_type}.{kind}_{self.model_type}:{self.stem}{suffix}"

    @property
    def vllm_model(self) -> str:
        return f"vllm.model_executor.models.{self.vllm_module}:{self.stem}ThinkerForConditionalGeneration"


QWEN2_5 = Family("Qwen2.5-Omni", "qwen2_5_omni", "Qwen2_5Omni", "qwen2_5_omni", "qwen2_5_omni_thinker", "0.8.5")
QWEN3 = Family("Qwen3-Omni", "qwen3_omni_moe", "Qwen3OmniMoe", "qwen3_omni", "qwen3_omni_moe_thinker", "0.11.1")
FAMILIES = {family.model_type: family for family in (QWEN2_5, QWEN3)}

_ROLES = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
_QWEN3_5_TYPES = ("qwen3_5", "qwen3_5_moe")
_QWEN3_5_ROLES = ("image", "video", "vision_start", "vision_end")


def family_of(holder: Any) -> Family | None:
    """The family of an ms-swift model, template, engine or arguments object."""
    return FAMILIES.get(getattr(holder.model_meta, "model_type", ""))


def has_known_media(holder: Any) -> bool:
    """Whether the plugin knows this model's media tokens and media settings."""
    return getattr(holder.model_meta, "model_type", "") in (*FAMILIES, *_QWEN3_5_TYPES)


def media_token_ids(processor: Any) -> dict[str, int]:
    """The id of each media placeholder and marker, by role."""
    roles = _ROLES if hasattr(processor, "audio_token") else _QWEN3_5_ROLES
    return {role: processor.tokenizer.convert_tokens_to_ids(getattr(processor, f"{role}_token")) for role in roles}
