"""What the Qwen-Omni families have in common."""

from typing import Any

from swift_omni_grpo.models.spec import ModelSpec


class OmniSpec(ModelSpec):
    patches = frozenset({
        "token-counts", "tokenizer-counts", "tokenizer-proxy", "reference-positions", "interleaved-embeddings",
        "whole-positions-in-generate",
    })  # fmt: skip
    media_roles = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
    reads_media = shares_compute = syncs_every_parameter = True
    vision_utils = "qwen_omni_utils"
    vllm_fields = "vllm.model_executor.models.qwen2_5_omni_thinker:create_qwen2_5_omni_thinker_field_factory"
    unserved = frozenset({"talker", "token2wav", "code2wav"})

    def __init__(self) -> None:
        (name,) = self.model_types
        # Where its classes are, for the patches' targets.
        self.processor = f"transformers.models.{name}.processing_{name}:{self.stem}Processor"
        self.modeling = f"transformers.models.{name}.modeling_{name}:{self.stem}"
        self.vllm = f"vllm.model_executor.models.{self.vllm_module}:{self.stem}"

    def core(self, model: Any) -> Any:
        return getattr(model, "thinker", model)  # which may also come bare

    def language_model(self, model: Any) -> Any:
        return self.core(model).model

    def head(self, model: Any) -> Any:
        return self.core(model).lm_head

    def checkpoint_name(self, vllm_name: str) -> str:
        return "thinker." + vllm_name.removeprefix("language_model.")

    def split_towers(self, vllm_source: str) -> tuple[str, ...]:
        return ("vision",)
