"""The base spec of Qwen-VL and Qwen-Omni."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import ModelSpec
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.template import Template

_SAME_IN_VLLM = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")


class QwenSpec(ModelSpec):
    """Describes a model with M-RoPE, whose vision tower takes a grid of patches."""

    packs_media = fits_vllm = True
    layout_factory = ""  # vLLM's

    def vllm_fields(self, template: "Template", encoded: Mapping[str, Any]) -> dict[str, Any]:
        import torch

        fields = {name: encoded[name] for name in _SAME_IN_VLLM if name in encoded}
        for name in ("video_second_per_grid", "second_per_grid_ts"):
            if name in encoded and "video_grid_thw" in fields:
                fields["second_per_grid_ts"] = torch.as_tensor(encoded[name], dtype=torch.float32)
        return fields

    def vllm_layout(self, template: "Template", fields: dict[str, Any]) -> dict[str, Any]:
        layout = dict(resolve(self.layout_factory)(template.processor.image_processor.merge_size)(fields))
        layout.setdefault("second_per_grid_ts", layout["video_grid_thw"])  # one for each video
        return layout
