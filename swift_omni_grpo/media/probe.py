"""Makes small rows of synthetic media, on which a model's default spec is verified."""

import io
from collections.abc import Collection
from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile
from PIL import Image

if TYPE_CHECKING:
    from swift.template import Template


def probe_row(kinds: Collection[str], count: int = 1) -> dict[str, Any]:
    """Return a prompt with `count` items of each kind, which differ in size. It is the same on every rank."""
    noise = np.random.default_rng(0)
    row: dict[str, Any] = {}
    if "image" in kinds:  # narrow, since some processors scale any image up to a grid of tiles
        shapes = [(112 + 56 * index, 448, 3) for index in range(count)]
        row["images"] = [Image.fromarray(noise.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]
    if "audio" in kinds:
        files = [io.BytesIO() for _ in range(count)]
        for index, file in enumerate(files):
            soundfile.write(file, noise.uniform(-0.5, 0.5, 16000 + 8000 * index), 16000, format="WAV")
        row["audios"] = [file.getvalue() for file in files]
    return {"messages": [{"role": "user", "content": "What is this?"}], **row}


def untruncated(template: "Template", mode: str = "transformers") -> "Template":
    """Return a copy of a template that encodes in `mode` and never truncates. Threads share the original."""
    template = copy(template)
    template.mode, template.max_length = mode, None
    return template


def encode(template: "Template", row: dict[str, Any], mode: str = "transformers") -> dict[str, Any]:
    """Encode a row without truncating it."""
    return untruncated(template, mode).encode(row)
