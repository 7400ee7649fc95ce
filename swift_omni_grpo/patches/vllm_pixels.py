"""Lets pixels travel to vLLM's workers as bytes, and normalises them there."""

from swift_omni_grpo.media import pixels
from swift_omni_grpo.patches import Original, wrapping


@wrapping("vllm.multimodal.utils:_batch_mm_items", "vLLM 0.23, 0.32", "every family normalises on its device")
def pixels_as_bytes(original: Original, *args: object, **kwargs: object) -> object:
    """Pixels are hashed, cached and copied from process to process as floats, at up to four times their size."""
    batch = original(*args, **kwargs)
    for name in pixels.PARTS:
        if (each := batch.pop(name + pixels.STATISTICS, None)) is not None:
            batch[name] = pixels.normalised(batch[name], each[0])
    return batch
