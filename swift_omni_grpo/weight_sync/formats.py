"""Checks that an engine's quantization lets it take the trainer's weights."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from swift.model import ModelInfo


def unfit_format(quantization: str | None, model_info: "ModelInfo", args: object) -> str | None:
    """Return why an engine with this quantization cannot take the trainer's weights, or None.

    If the trainer is quantised too, any mismatch is left for the load reports to find.
    """
    if not quantization or model_info.quant_method or getattr(args, "fp8_param_gather", False):
        return None
    return (
        f"vLLM is quantised ({quantization}) and the trainer is not, so it cannot take the trainer's weights. "
        "Serve the trainer's own checkpoint, without vllm_quantization."
    )
