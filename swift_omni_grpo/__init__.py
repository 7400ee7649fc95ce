"""GRPO on Qwen-Omni models in ms-swift. Importing this package patches nothing; `install()` does."""

# ruff: noqa: F401

from importlib import import_module
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.install import install
from swift_omni_grpo.utils.versions import VERSION as __version__

if TYPE_CHECKING:
    from swift_omni_grpo.backends.transformers.step import OmniGRPOTrainer
    from swift_omni_grpo.errors import ToolError
    from swift_omni_grpo.models import ModelSpec, register_spec
    from swift_omni_grpo.rewards import reward
    from swift_omni_grpo.settings import Settings
    from swift_omni_grpo.tool_use.registry import tool
    from swift_omni_grpo.tools.demo.miniature import miniature_recipe
    from swift_omni_grpo.tools.doctor.diagnose import doctor
    from swift_omni_grpo.tools.launcher.preview import preview
    from swift_omni_grpo.tools.launcher.train import train

# Resolved on first use, because the trainer alone takes many seconds to import.
_MODULES = {
    "ModelSpec": "models",
    "OmniGRPOTrainer": "backends.transformers.step",
    "Settings": "settings",
    "ToolError": "errors",
    "doctor": "tools.doctor.diagnose",
    "miniature_recipe": "tools.demo.miniature",
    "preview": "tools.launcher.preview",
    "register_spec": "models",
    "reward": "rewards",
    "tool": "tool_use.registry",
    "train": "tools.launcher.train",
}
__all__ = ["install", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
