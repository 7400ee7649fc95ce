"""The base spec of Qwen-VL and Qwen-Omni, and the rule for their M-RoPE positions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.models.spec import ModelSpec
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.template import Template
    from torch import Tensor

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


def whole_positions(positions: "Tensor", attention_mask: "Tensor") -> tuple["Tensor", "Tensor"]:
    """Return the integer positions of left-padded prompts, and each prompt's offset for the tokens that follow it.

    `positions` is (3, prompts, tokens), `attention_mask` is (prompts, tokens), and the offsets are (prompts, 1).
    Qwen3-Omni's positions can be fractions, which ms-swift truncates for training and vLLM cannot hold. A completion
    continues from the prompt's last position, as it does in training; that is not always the largest one.
    """
    positions = positions.long()
    return positions, positions[0, :, -1:] + 1 - attention_mask.sum(-1, keepdim=True)
