"""Implements `preview()`, which shows the frames, the audio and the prompt that the model gets for one row."""

import html
import io
import pickle
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image

from swift_omni_grpo.errors import ConfigError, DataError
from swift_omni_grpo.server.from_recipe import SHARED
from swift_omni_grpo.tools.launcher.plan import ENTRY
from swift_omni_grpo.tools.launcher.train import Source, with_overrides
from swift_omni_grpo.tools.report.previews import data_uri
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.processes import Child, log_tail
from swift_omni_grpo.utils.recipe import as_flags

_KEYS = (*SHARED, "dataset", "columns", "custom_dataset_info")


@dataclass(frozen=True)
class Preview:
    """One row as the model gets it, which displays itself in a notebook.

    Images are uint8 (height, width, RGB), and videos are uint8 (frames, height, width, RGB).
    """

    prompt: str  # a run of media tokens reads as [id * count]
    tokens: int
    images: list[np.ndarray] = field(repr=False)
    videos: list[np.ndarray] = field(repr=False)
    sounds: list[np.ndarray] = field(repr=False)  # mono; a video's audio track is one of them
    rate: int | None

    def _repr_html_(self) -> str:
        parts = [f"<pre>{html.escape(self.prompt)}</pre><p>{self.tokens} tokens</p>"]
        for frames in (*self.videos, *(image[None] for image in self.images)):
            count, height, width = frames.shape[:3]
            parts += [f"<p>{count} of {width} x {height} pixels</p>", *map(_image, frames)]
        for audio in self.sounds:
            assert self.rate is not None
            soundfile.write(wave := io.BytesIO(), audio, self.rate, format="WAV")
            parts.append(f"<p>{len(audio) / self.rate:.2f} s at {self.rate} Hz</p>")
            parts.append(f'<audio controls src="{data_uri("audio/wav", wave)}"></audio>')
        return "\n".join(parts)


def preview(recipe: Source, /, row: int = 0, **overrides: Any) -> Preview:
    """Encode a row of the recipe's data set as its trainer would, without loading weights.

    The recipe and the overrides are those that `train()` takes.
    """
    values, environ = with_overrides(recipe, overrides)
    if missing := [key for key in ("model", "dataset") if not values.get(key)]:
        raise ConfigError(f"A preview needs the recipe's {' and '.join(missing)}. Add {missing[0]}=... to the call.")
    flags = as_flags({key: value for key, value in values.items() if key.replace("-", "_") in _KEYS})
    with tempfile.TemporaryDirectory(prefix="omni-grpo-") as folder:
        output, log = Path(folder, "row.pickle"), Path(folder, "log")
        environ = {name: str(value) for name, value in values["ENV"].items()} | environ | {notes.FOLDER: folder}
        # In a child, because ms-swift reads the media settings once, from the environment.
        command = [sys.executable, str(ENTRY / "preview_row.py"), str(row), str(output), *flags]
        with Child(command, env=environ, log=log) as child:
            if child.process.wait():
                raise DataError(f"Row {row} cannot be shown. {notes.Notes(folder).read(notes.ERROR) or log_tail(log)}")
        return Preview(**pickle.loads(output.read_bytes()))


def _image(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), format="PNG")
    return f'<img style="display:inline;margin:2px" src="{data_uri("image/png", file)}">'
