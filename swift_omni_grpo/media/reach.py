"""Refuses a model and a template that would leave a row's media out of the prompt."""

import re
from collections.abc import Mapping
from typing import Any

from swift.template import Template

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.models import SPECS, spec_of
from swift_omni_grpo.utils.upstream import logger

# What the names of a processor's outputs have in them. Some templates make images of a video.
_OUTPUTS = dict.fromkeys(("image", "video"), "pixel|patch") | {"audio": "audio|input_features|input_values|speech"}


class MediaReach:
    """Checks each kind of media once, on the first row of that kind that can be encoded."""

    def __init__(self, template: Template) -> None:
        self._template, self._spec = template, spec_of(template)
        # A checkpoint's own code may take media in any form, even as a path in the text.
        is_opaque = template.model_meta.is_multimodal and not self._spec.reads_media
        self._unchecked = set() if is_opaque else set(_OUTPUTS)

    def check(self, row: Mapping[str, Any]) -> None:
        """Raise ConfigError if the model would get this row without its media."""
        kinds = sorted(kind for kind in set(self._unchecked) if row.get(f"{kind}s"))
        if not kinds:
            return
        template, model_type = self._template, self._template.model_meta.model_type
        if not template.model_meta.is_multimodal:
            raise ConfigError(
                f"The rows' {kinds[0]}s would not reach the model: its type, {model_type}, takes only text. Use a "
                "multimodal model. If only a reward reads them, give the column another name."
            )
        try:
            encoded = encode(template, {name: value for name, value in row.items() if value is not None})
        except ConfigError:
            raise
        except Exception as error:  # the caller meets it again, and reports it as this row's fault
            logger.debug(f"A row cannot show whether its media reach the model: {error!r}")
            return
        for kind in kinds:
            items = row[f"{kind}s"]
            if cause := self._why_missing(encoded, kind, len(items) if isinstance(items, list) else 1):
                raise ConfigError(f"The rows' {kind}s would not reach the model: {cause}. {remedy(template)}")
            self._unchecked.discard(kind)

    def _why_missing(self, encoded: dict[str, Any], kind: str, items: int) -> str | None:
        template, name = self._template, self._template.template_meta.template_type
        if not any(re.search(_OUTPUTS[kind], field) for field in encoded):
            return f"the template {name} leaves them out"
        merges_by_itself = type(template)._post_encode is not Template._post_encode
        if kind in self._spec.kinds and not merges_by_itself:
            count = encoded["input_ids"].count(self._spec.media_token_ids(template.processor)[kind])
            if count <= items:
                return f"the template {name} does not expand <{kind}> into a placeholder for each embedding"
        return None


def remedy(template: Template) -> str:
    """Return what to do about a template that does not suit its model."""
    for spec in SPECS:
        if spec.mistaken_for == template.model_meta.model_type:
            return f"If this is {spec.title}, set model_type: {spec.model_types[0]}."
    return "Check model_type and template, and that the model takes this kind of media."
