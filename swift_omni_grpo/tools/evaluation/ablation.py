"""Takes the audio or the image out of a prompt between its decoding and the processor.

The blanks are new arrays of the same shape: token counts stay, the media caches keep the originals, and whatever is
keyed on content (the processor memo, vLLM's caches) sees other content.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from swift.template import StdTemplateInputs, Template

from swift_omni_grpo.utils.upstream import wrap

REQUEST_INDEX = "omni_grpo_request_index"  # the key for a request's place in its batch; the template passes it along
_MODALITIES = {"images": "image", "videos": "image", "audios": "audio"}


@dataclass
class Ablation:
    """The modality to hide in one batch, and those found in each request.

    It is set on the template as `omni_ablation`.
    """

    hidden: str | None
    found: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    unreachable: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))


@functools.cache
def enable_ablation() -> None:
    """Patch the base template to blank media after they are read, and before a model's template calls its processor."""

    @wrap("swift.template:Template._preprocess_inputs")
    def _images(original: Callable[..., Any], template: Template, inputs: StdTemplateInputs) -> None:
        original(template, inputs)
        _visit(template, inputs, "images")  # some templates process these before that call

    @wrap("swift.template:Template._encode")
    def _all(original: Callable[..., Any], template: Template, inputs: StdTemplateInputs) -> Any:
        encoded = original(template, inputs)
        for name in _MODALITIES:
            _visit(template, inputs, name, last_chance=True)
        return encoded


def _visit(template: Template, inputs: StdTemplateInputs, name: str, last_chance: bool = False) -> None:
    """Note what the request's media list `name` holds, and blank it if its modality is hidden."""
    ablation, request = getattr(template, "omni_ablation", None), inputs.extra_kwargs.get(REQUEST_INDEX)
    if ablation is None or request is None:
        return
    items, modality = getattr(inputs, name), _MODALITIES[name]
    for index, item in enumerate(items):
        parts = _decoded_parts(item)
        if not parts and last_chance:
            ablation.unreachable[request].add(modality)
        # Silence stands in for a video's missing track.
        if any(modality == "image" or part.any() for part in parts):
            ablation.found[request].add(modality)
        if modality == ablation.hidden:
            items[index] = _blank(item)


def _decoded_parts(item: object) -> list[Any]:
    """Return an item's decoded arrays, which come bare, as a list of frames, or in a tuple with a rate or metadata."""
    if isinstance(item, list | tuple):
        return [part for inner in item for part in _decoded_parts(inner)]
    return [item] if isinstance(item, Image.Image | np.ndarray | torch.Tensor) else []


def _blank(item: object) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map(_blank, item))
    if isinstance(item, Image.Image):
        return Image.new("RGB", item.size)
    if isinstance(item, np.ndarray):
        return np.zeros(item.shape, item.dtype)
    return torch.zeros_like(item) if isinstance(item, torch.Tensor) else item
