"""Keeps the padding of a packed micro-batch out of its completion mask."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, wrapping

if TYPE_CHECKING:
    from torch import Tensor


@wrapping("swift.rlhf_trainers.utils:build_completion_mask_and_seq_lengths", "ms-swift 4.6", "it counts only rows")
def padding_is_no_row(original: Original, labels: "Tensor", batch_size: int, **options: object) -> Any:
    """Under Megatron, the padding of a packed micro-batch of over two rows counts as more rows, which ends the run."""
    mask, lengths, longest = original(labels, batch_size, **options)
    return mask[:batch_size], lengths[:batch_size], longest
