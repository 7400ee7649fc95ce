"""Keeps Gemma 3's attention bidirectional inside an image."""

from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import Original, wrapping

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template

_TEMPLATE = "swift.template.templates.gemma:Gemma3VisionTemplate"


@wrapping(f"{_TEMPLATE}._encode", "ms-swift 4.6 with transformers 5.19", "it takes the id from the config")
def image_token_types(original: Original, template: "Template", inputs: "StdTemplateInputs") -> dict[str, Any]:
    """Gemma 3's template marks an image's start token instead of its image tokens, so their attention is causal."""
    encoded = original(template, inputs)
    types = [int(token == template.config.image_token_id) for token in encoded["input_ids"]]
    return encoded | {"token_type_ids": types}
