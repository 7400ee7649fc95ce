"""Computes M-RoPE positions as the trainer does: with transformers' code, truncated to integers."""

from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from transformers import PretrainedConfig


def position_source(owner: str, config: "PretrainedConfig") -> Any:
    """Return a weightless instance of the class `owner`, on which transformers' `get_rope_index` can be called."""
    cls = resolve(owner)
    source = cls.__new__(cls)
    torch.nn.Module.__init__(source)  # the class's own would change the config's attention settings
    source.config = config
    source.spatial_merge_size = config.vision_config.spatial_merge_size
    return source


def whole_positions(positions: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the integer positions of left-padded prompts, and each prompt's offset for the tokens that follow it.

    `positions` is (3, prompts, tokens), `attention_mask` is (prompts, tokens), and the offsets are (prompts, 1).
    Qwen3-Omni's positions can be fractions, which ms-swift truncates for training and vLLM cannot hold. A completion
    continues from the prompt's last position, as it does in training; that is not always the largest one.
    """
    positions = positions.long()
    return positions, positions[0, :, -1:] + 1 - attention_mask.sum(-1, keepdim=True)
