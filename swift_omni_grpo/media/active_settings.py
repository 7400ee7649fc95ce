"""Reads the media settings that are in force, and restores a checkpoint's."""

import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.media import settings as stored
from swift_omni_grpo.models import SPECS, ModelSpec, spec_of
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils import portability
from swift_omni_grpo.utils.checkpoints import resumed_from
from swift_omni_grpo.utils.upstream import resolve

if TYPE_CHECKING:
    from swift.arguments import BaseArguments
    from swift.template import Template

# ms-swift copies these variables into its vision utils. The token limits have older spellings, in pixels.
_OLDER = {
    "IMAGE_MIN_TOKEN_NUM": "MIN_PIXELS",
    "IMAGE_MAX_TOKEN_NUM": "MAX_PIXELS",
    "VIDEO_MIN_TOKEN_NUM": "VIDEO_MIN_PIXELS",
    "VIDEO_MAX_TOKEN_NUM": "VIDEO_MAX_PIXELS",
}
_FRAMES = ("FPS", "FPS_MIN_FRAMES", "FPS_MAX_FRAMES", "FRAME_FACTOR")
_VISION = (*_FRAMES, "MAX_RATIO", "MODEL_SEQ_LEN", "SPATIAL_MERGE_SIZE", *_OLDER)
AUDIO_BACKEND = "SWIFT_AUDIO_LOAD_BACKEND"
TOOL_SETTINGS = ("OMNI_GRPO_TOOLS", "OMNI_GRPO_TOOL_TOKENS")
_OTHER = (AUDIO_BACKEND, "OMNI_GRPO_MEDIA_ENGINE", "OMNI_GRPO_VIDEO_BACKEND", *TOOL_SETTINGS)
_MAX_PIXELS = "--max_pixels"
CARRIED = [stored.FILE, portability.LOADER, portability.PLUGINS]  # from a checkpoint to a model that is made of it

settings = Settings.model_construct()  # with which this process reads media; startup.py sets them


def current(template: "Template") -> dict[str, Any]:
    """Return the media settings that are in force for `template`.

    The values are resolved, so that a default on one side equals the same number spelt out on the other.
    """
    spec = spec_of(template)
    values: dict[str, Any] = {_MAX_PIXELS: template.max_pixels}
    values |= {name: getattr(template, name.lower(), None) for name in spec.media_variables}
    if spec.vision_utils:
        values |= vision_constants(spec)
    else:
        values |= {k.upper(): v for k, v in (getattr(template.processor, "global_vars", None) or {}).items()}
    if not spec.reads_media:
        return values
    if settings.media_engine:
        return values | ({"OMNI_GRPO_VIDEO_BACKEND": video_backend()} if spec.vision_utils else {})
    return values | {"OMNI_GRPO_MEDIA_ENGINE": False, AUDIO_BACKEND: os.environ.get(AUDIO_BACKEND, "librosa")}


def vision_constants(spec: ModelSpec) -> dict[str, Any]:
    """Return the frame-sampling and size constants of the spec's vision utils, such as FPS."""
    vision = resolve(f"{spec.vision_utils}:vision_process")
    return {name: getattr(vision, name) for name in _VISION if hasattr(vision, name)}


def video_backend() -> str:
    """Return the library that reads a video's frames."""
    return settings.video_backend or ("decord" if os.environ.get("FORCE_QWENVL_VIDEO_READER") == "decord" else "pyav")


def given() -> dict[str, str]:
    """Return the media variables that are set in this process."""
    return {name: os.environ[name] for name in _known() if name in os.environ and name not in _OTHER}


@functools.cache
def _known() -> list[str]:
    """Return the names of all media variables. ms-swift's templates list theirs nowhere, and read each as they go."""
    sources = Path(resolve("swift.template.templates:__file__")).parent.glob("*.py")
    read = {
        name.upper() for path in sources for name in re.findall(r"get_env_args\(\s*'(\w+)'", path.read_text("utf-8"))
    }
    return sorted({*_VISION, *_OTHER, *(name for spec in SPECS for name in spec.media_variables), *read})


def make_portable(model: Path, max_pixels: int | None) -> None:
    """Let a saved model load elsewhere, with the media variables that are set in this process."""
    has_media = (model / stored.FILE).exists()
    portability.make_portable(model, given() if has_media else {}, max_pixels if has_media else None, CARRIED)


def restore(args: "BaseArguments") -> list[str]:
    """Apply the settings of the checkpoint in `args` wherever the user gave none. Returns lines for the log."""
    folders = [resumed_from(vars(args)), *args.adapters, args.model_dir]
    for folder in filter(None, folders):
        if (values := stored.load(Path(folder))) is not None:
            break
    else:
        return []
    args.max_pixels = args.max_pixels or values.get(_MAX_PIXELS)
    notes, before = [f"media settings from {folder}"], set(os.environ)
    # Known names only: a downloaded checkpoint must not be able to set any variable it likes.
    superseded = {older for name, older in _OLDER.items() if name in values}
    for name in (name for name in _known() if name in values and name not in superseded):
        used = next((spelling for spelling in (name, _OLDER.get(name, name)) if spelling in before), name)
        ours, theirs = os.environ.setdefault(used, str(values[name])), str(values[name])
        if used != name or ours.lower().removesuffix(".0") != theirs.lower().removesuffix(".0"):
            notes.append(f"{used}={ours} is kept; the checkpoint was trained with {name}={theirs}")
    return notes
