"""Fixes how mcore-bridge adds a vision tower's deepstack features."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, wrapping
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from torch import Tensor


@wrapping("mcore_bridge.model.mm_gpts.qwen3_vl:Qwen3VL_Vit._get_inputs_embeds", "mcore-bridge 1.6", "it reorders them")
def deepstack_by_position(original: Original, towers: Any, embeddings: "Tensor", *args: object) -> Any:
    """A padded micro-batch's deepstack features are listed row by row, but added position by position."""
    config = towers.config
    if len(embeddings) == 1 or config.context_parallel_size > 1:  # which takes only one row
        return original(towers, embeddings, *args)
    with temporarily(config, sequence_parallel=False):
        result = original(towers, embeddings, *args)
    mask, features = result["visual_pos_masks"], result["deepstack_visual_embeds"]  # positions x rows
    if mask is None or features is None:
        return result
    order = (mask.T.flatten().cumsum(0) - 1).view_as(mask.T).T
    if config.sequence_parallel:
        rank = resolve("megatron.core:mpu").get_tensor_model_parallel_rank()
        mask, order = (whole.chunk(config.tensor_model_parallel_size)[rank] for whole in (mask, order))
    return result | {"visual_pos_masks": mask, "deepstack_visual_embeds": features[:, order[mask]]}
