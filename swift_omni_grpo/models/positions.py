"""M-RoPE positions as the trainer has them: transformers' own, cut to whole numbers."""

from typing import Any

import torch

from swift_omni_grpo.utils.upstream import resolve


def position_source(owner: str, config: Any) -> Any:
    """An object of the class `owner`, with transformers' `get_rope_index` and no weights."""
    cls = resolve(owner)
    source = cls.__new__(cls)
    torch.nn.Module.__init__(source)  # the class's own would change the config's attention settings
    source.config = config
    source.spatial_merge_size = config.vision_config.spatial_merge_size
    return source


def whole_positions(positions: torch.Tensor, attention_mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions of left-padded prompts, and each prompt's offset for the tokens that follow it.

    Qwen3-Omni's can be fractions, which ms-swift truncates for training and vLLM cannot hold. A completion goes on
    from the prompt's last position, as it does in training; that is not always the largest one.
    """
    positions = positions.long()
    return positions, positions[0, :, -1:] + 1 - attention_mask.sum(-1, keepdim=True)
