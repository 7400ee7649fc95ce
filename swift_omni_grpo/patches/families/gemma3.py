"""Keeps Gemma 3's attention bidirectional inside an image."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap

if TYPE_CHECKING:
    from swift.template import StdTemplateInputs, Template

_TEMPLATE = "swift.template.templates.gemma:Gemma3VisionTemplate"


@patch(f"{_TEMPLATE}._encode", "ms-swift 4.6 with transformers 5.19", "it takes the id from the config")
def image_token_types(target: str) -> None:
    """Gemma 3's template marks an image's start token instead of its image tokens, so their attention is causal."""

    @wrap(target)
    def _(original: Callable[..., dict[str, Any]], template: "Template", inputs: "StdTemplateInputs") -> dict[str, Any]:
        encoded = original(template, inputs)
        types = [int(token == template.config.image_token_id) for token in encoded["input_ids"]]
        return encoded | {"token_type_ids": types}
