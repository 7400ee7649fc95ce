"""Patches stay bytes, a quarter of their size, until a tower needs them. The floats are the processor's own."""

from typing import Any

import torch

PARTS = {"pixel_values": "image_processor", "pixel_values_videos": "video_processor"}  # by what each makes
AS_BYTES = {"do_rescale": False, "do_normalize": False}
STATISTICS = "_statistics"  # ends the name of the field that goes to vLLM with bytes


def statistics(part: Any) -> torch.Tensor:
    """Each channel's mean and deviation, as this image or video processor would apply them to bytes."""
    values = torch.tensor([part.image_mean, part.image_std] if part.do_normalize else [[0.0] * 3, [1.0] * 3])
    return values * (1.0 / part.rescale_factor) if part.do_rescale else values


def normalised(patches: torch.Tensor, statistics: torch.Tensor) -> torch.Tensor:
    mean, deviation = statistics.to(patches.device)[:, :, None]
    return patches.unflatten(-1, (3, -1)).to(torch.float32, copy=True).sub_(mean).div_(deviation).flatten(-2)
