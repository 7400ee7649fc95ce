"""Qwen2.5-VL and Qwen3-VL, and what Qwen3.5 has in common with them."""

from typing import Any

from swift_omni_grpo.models.qwen import QwenSpec


class QwenVL(QwenSpec):
    media_roles = ("image", "video", "vision_start", "vision_end")
    vision_utils = "qwen_vl_utils"
    layout_factory = "vllm.model_executor.models.qwen2_vl:_create_qwen2vl_field_factory"

    def towers(self, model: Any) -> tuple[Any, ...]:
        return (next(module.visual for module in model.modules() if "visual" in module._modules),)

    def media_token_ids(self, processor: Any) -> dict[str, int]:
        """Qwen2.5-VL's processor does not name its markers."""
        spellings = (processor.image_token, processor.video_token, "<|vision_start|>", "<|vision_end|>")
        return dict(zip(self.media_roles, processor.tokenizer.convert_tokens_to_ids(list(spellings)), strict=True))


class Qwen2_5VL(QwenVL):
    title, model_types = "Qwen2.5-VL", ("qwen2_5_vl",)
    patches = frozenset({"video-positions"})
    video_patch_size = 14


class Qwen3VL(QwenVL):
    title = "Qwen3-VL"
    model_types: tuple[str, ...] = ("qwen3_vl", "qwen3_vl_moe")

    def placeholder_runs(self, fields: dict[str, Any]) -> dict[str, list[int]]:
        """A video is a run of placeholders for each frame, between timestamps."""
        return {"video": fields["video_grid_thw"][:, 0].tolist()} if "video_grid_thw" in fields else {}
