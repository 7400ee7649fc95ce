"""Qwen2.5-VL and Qwen3-VL, and what Qwen3.5 has in common with them."""

from typing import Any

from swift_omni_grpo.models.spec import ModelSpec


class QwenVL(ModelSpec):
    title = "Qwen-VL"
    model_types: tuple[str, ...] = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe")
    media_roles = ("image", "video", "vision_start", "vision_end")
    shares_compute = True

    def towers(self, model: Any) -> tuple[Any, Any]:
        return next(module.visual for module in model.modules() if "visual" in module._modules), None

    def media_token_ids(self, processor: Any) -> dict[str, int]:
        """Qwen2.5-VL's processor does not name its markers."""
        spellings = (processor.image_token, processor.video_token, "<|vision_start|>", "<|vision_end|>")
        return dict(zip(self.media_roles, processor.tokenizer.convert_tokens_to_ids(list(spellings)), strict=True))
