"""Fixes ms-swift's template for Qwen2-Audio, and its list of that model's parts."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, patch, wrapping
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template


@wrapping("swift.template.templates.qwen:Qwen2AudioTemplate._encode", "ms-swift 4.6", "the template expands the tag")
def expanded_audio_tag(original: Original, template: "Template", inputs: "StdTemplateInputs") -> dict[str, Any]:
    """Qwen2-Audio's tag is expanded inside the forward pass, so a padded batch's logits miss their tokens."""
    encoded = original(template, inputs)
    if not inputs.audios:
        return encoded
    frames = encoded["feature_attention_mask"].sum(1).tolist()
    counts = [(count + 1) // 2 // 2 for count in frames]  # a strided convolution, then a pooling
    if min(counts) < 2:  # transformers takes a lone placeholder for a tag that it has yet to expand
        raise ValueError("it has audio of under 70 ms, which is too short for Qwen2-Audio")
    token, names = template.config.audio_token_id, ("input_ids", "labels", "loss_scale")
    tags = [at for at, found in enumerate(encoded["input_ids"]) if found == token]
    expanded = template._extend_tokens(*map(encoded.get, names), tags, lambda index: [token] * counts[index])
    return encoded | dict(zip(names, expanded, strict=True))


@patch("swift.model:MODEL_MAPPING", "ms-swift 4.6 with transformers 5", "its paths begin with `model.`")
def audio_tower_paths(target: str) -> bool:
    """Qwen2-Audio's parts are sought under their old paths, so --freeze_vit freezes nothing."""
    paths = resolve(target)["qwen2_audio"].model_arch
    if paths.vision_tower[0].startswith("model."):
        return False
    for part in ("language_model", "aligner", "vision_tower"):
        setattr(paths, part, [f"model.{path}" for path in getattr(paths, part)])
    paths.language_model.append("lm_head")
    return True
