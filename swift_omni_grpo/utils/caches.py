"""Gives the libraries somewhere to write when the home folder is read-only, as it often is in a container."""

import os
import tempfile
from pathlib import Path

from swift_omni_grpo.errors import ConfigError

_VARIABLES = ("XDG_CACHE_HOME", "MODELSCOPE_CACHE", "TRITON_CACHE_DIR", "VLLM_CONFIG_ROOT", "FLASHINFER_WORKSPACE_BASE")


def leave_read_only_home() -> Path | None:
    """Point the libraries' caches at a temporary folder and return it, or return None if the home is writable.

    Variables that the user has set are kept.
    """
    home = Path(os.path.expanduser("~"))
    if os.access(home / ".cache" if os.path.isdir(home / ".cache") else home, os.W_OK):
        return None
    folder = Path(tempfile.gettempdir(), f"omni-grpo-home-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():  # compiled kernels are loaded from it
        raise ConfigError(f"{home} is read-only, and {folder} is another user's. Set TMPDIR to a folder of your own.")
    if not {"HF_HOME", "XDG_CACHE_HOME"} & os.environ.keys():  # what is stored there can still be read
        for name, part in (("HF_HUB_CACHE", "hub"), ("HF_TOKEN_PATH", "token")):
            if os.path.exists(stored := home / ".cache" / "huggingface" / part):
                os.environ.setdefault(name, str(stored))
    for name in _VARIABLES:
        os.environ.setdefault(name, str(folder / name.lower()))
    return folder
