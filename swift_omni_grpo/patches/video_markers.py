"""Gives a Qwen3.5 or Qwen3-VL video the same markers in vLLM as in the trainer."""

from typing import Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.host import resolve, wrap

_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


@patch("swift.template.templates.qwen:Qwen2VLTemplate.replace_tag", "vLLM 0.23", "vLLM 0.32 is the oldest supported")
def outer_video_markers(target: str) -> None:
    """transformers 5.12 keeps a pair of markers around a Qwen3.5 video's frames, and vLLM drops it."""

    @wrap(target)
    def _(original: Any, template: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = original(template, *args, **kwargs)
        if template.mode == "vllm" and template.version == "v3" and pieces == [_VIDEO] and _hosts_disagree():
            return [f"<|vision_start|>{_VIDEO}<|vision_end|>"]  # a second pair, for vLLM to drop
        return pieces


def _hosts_disagree() -> bool:
    """Asked late: vLLM's model classes are not imported before an engine starts."""
    kept_by_transformers = "replace_video_token" in vars(resolve("transformers:Qwen3VLProcessor"))
    in_vllm = resolve("vllm.model_executor.models.qwen3_vl:Qwen3VLMultiModalProcessor")
    return kept_by_transformers and not hasattr(in_vllm, "_expands_only_video_token")
