"""Compares the media settings of a trainer and a server, and stores them with a checkpoint."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import ConfigError

FILE = "omni_grpo_media.json"
FORMAT = 1


def require_same(trainer: Mapping[str, Any], server: Mapping[str, Any], server_name: str) -> None:
    """Raise ConfigError, with both values, if a media setting differs between the trainer and a server."""
    differences = [
        f"{name} is {trainer.get(name)} on the trainer and {server.get(name)} on the server"
        for name in sorted({*trainer, *server})
        if trainer.get(name) != server.get(name)
    ]
    if differences:
        raise ConfigError(
            f"The trainer and {server_name} read media differently: {'; '.join(differences)}. "
            "Give both the same values, for example through the ENV block of their recipes."
        )


def save(settings: Mapping[str, Any], checkpoint: Path) -> None:
    """Store the media settings in a checkpoint."""
    (checkpoint / FILE).write_text(json.dumps({"format": FORMAT, "settings": settings}, indent=2) + "\n")


def load(checkpoint: Path) -> dict[str, Any] | None:
    """Return the media settings that are stored in a checkpoint, or None if it has none."""
    path = checkpoint / FILE
    if not path.is_file():
        return None
    remedy = "Fix it, or delete it and set the media variables yourself."
    try:
        stored = json.loads(path.read_bytes())
        version, settings = stored["format"], dict(stored["settings"])
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path} cannot be read ({error!r}). {remedy}") from error
    if version != FORMAT:
        raise ConfigError(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade swift-omni-grpo.")
    return settings
