"""The specs of Qwen2.5-VL and Qwen3-VL. Qwen3.5's builds on them."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.qwen import QwenSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class QwenVL(QwenSpec):
    media_roles = ("image", "video", "vision_start", "vision_end")
    vision_utils = "qwen_vl_utils"
    layout_factory = "vllm.model_executor.models.qwen2_vl:_create_qwen2vl_field_factory"

    def towers(self, model: "PreTrainedModel") -> tuple[Any, ...]:
        return (next(module.visual for module in model.modules() if "visual" in module._modules),)


class Qwen2_5VL(QwenVL):
    title, model_types = "Qwen2.5-VL", ("qwen2_5_vl",)
    patches = frozenset({"video-positions"})
    video_patch_size = 14


class Qwen3VL(QwenVL):
    title = "Qwen3-VL"
    model_types: tuple[str, ...] = ("qwen3_vl", "qwen3_vl_moe")

    def placeholder_runs(self, fields: dict[str, Any]) -> dict[str, list[int]]:
        """Return each video's number of placeholder runs: one for each step of its time grid, between timestamps."""
        return {"video": fields["video_grid_thw"][:, 0].tolist()} if "video_grid_thw" in fields else {}
