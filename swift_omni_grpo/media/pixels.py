"""Keeps image patches as uint8, a quarter of their fp32 size, until a tower needs them.

Normalising them then gives the same floats as the processor would.
"""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, BaseVideoProcessor

PARTS = {"pixel_values": "image_processor", "pixel_values_videos": "video_processor"}  # by what each makes
AS_BYTES = {"do_rescale": False, "do_normalize": False}
STATISTICS = "_statistics"  # ends the name of the field that goes to vLLM with bytes


def statistics(part: "BaseImageProcessor | BaseVideoProcessor") -> torch.Tensor:
    """Return the channels' means and standard deviations that a processor would apply to uint8 pixels, as (2, 3)."""
    values = torch.tensor([part.image_mean, part.image_std] if part.do_normalize else [[0.0] * 3, [1.0] * 3])
    return values * (1.0 / part.rescale_factor) if part.do_rescale else values


def normalised(patches: torch.Tensor, statistics: torch.Tensor) -> torch.Tensor:
    """Return uint8 `patches`, of shape (..., 3 * pixels), in fp32 and normalised by the (2, 3) `statistics`."""
    mean, deviation = statistics.to(patches.device)[:, :, None]
    return patches.unflatten(-1, (3, -1)).to(torch.float32, copy=True).sub_(mean).div_(deviation).flatten(-2)
