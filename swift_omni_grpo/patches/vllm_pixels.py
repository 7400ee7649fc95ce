"""Lets pixels travel to vLLM's workers as bytes, and normalises them there."""

from collections.abc import Callable
from typing import Any

from swift_omni_grpo.media import pixels
from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap


@patch("vllm.multimodal.utils:_batch_mm_items", "vLLM 0.23, 0.32", "every family normalises on its device")
def pixels_as_bytes(target: str) -> None:
    """Pixels are hashed, cached and copied from process to process as floats, at up to four times their size."""

    @wrap(target)
    def _(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        batch = original(*args, **kwargs)
        for name in pixels.PARTS:
            if (each := batch.pop(name + pixels.STATISTICS, None)) is not None:
                batch[name] = pixels.normalised(batch[name], each[0])
        return batch
