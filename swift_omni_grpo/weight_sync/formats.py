"""Which engines can take the trainer's weights."""

from typing import Any


def unfit_format(quantization: str | None, model_info: Any, args: Any) -> str | None:
    """Why an engine with this quantization cannot. A trainer that is quantised too is left to the receipts."""
    if not quantization or model_info.quant_method or getattr(args, "fp8_param_gather", False):
        return None
    return (
        f"vLLM is quantised ({quantization}) and the trainer is not, so it cannot take the trainer's weights. "
        "Serve the trainer's own checkpoint, without vllm_quantization."
    )
