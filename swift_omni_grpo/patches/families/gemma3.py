"""Keeps Gemma 3's attention bidirectional inside an image."""

from typing import Any

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap

_TEMPLATE = "swift.template.templates.gemma:Gemma3VisionTemplate"


@patch(f"{_TEMPLATE}._encode", "ms-swift 4.6 with transformers 5.19", "it takes the id from the config")
def image_token_types(target: str) -> None:
    """Gemma 3's template marks an image's start in the place of its tokens, so the trainer attends causally there."""

    @wrap(target)
    def _(original: Any, template: Any, inputs: Any) -> dict[str, Any]:
        encoded = original(template, inputs)
        types = [int(token == template.config.image_token_id) for token in encoded["input_ids"]]
        return encoded | {"token_type_ids": types}
