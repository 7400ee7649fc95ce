"""Looks up and replaces names in ms-swift, vLLM and other upstream libraries.

A name that is gone fails at start-up, with the versions to install.
"""

import functools
import logging
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.utils.versions import INSTALL_TESTED

logger: Any = logging.getLogger("swift")  # ms-swift sets it up, and adds `warning_once`
ACTIVE = "SWIFT_OMNI_GRPO_ACTIVE"  # ms-swift's type of the model, inherited by every process that vLLM starts
PLUGIN_PATH = Path(__file__).parents[1] / "plugins" / "omni_grpo.py"  # for --external_plugins


def resolve(path: str) -> Any:
    """Import and return the object at 'module:attribute.attribute', or raise UpstreamError.

    Use it for a patch's target, or for a library that may not be installed.
    """
    try:
        return pkgutil.resolve_name(path if ":" in path else f"{path}:")
    except (ImportError, AttributeError) as error:
        raise UpstreamError(
            f"swift-omni-grpo needs {path}, which is missing here ({error}). {INSTALL_TESTED}"
        ) from error


def replace(path: str, value: object) -> None:
    """Rebind a name that must already exist."""
    resolve(path)
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    setattr(resolve(f"{module}:{owner}"), name, value)


def wrap(path: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that puts `wrapper(original, *args, **kwargs)` in the place of an upstream function."""

    def decorate(wrapper: Callable[..., Any]) -> None:
        original = resolve(path)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        replace(path, wrapped)

    return decorate


def is_megatron(args: object) -> bool:
    """Return whether `args` are Megatron's, without importing its argument classes, which import Megatron."""
    return hasattr(args, "tensor_model_parallel_size")


def on_cpu() -> bool:
    return resolve("swift.utils:get_device_count")() == 0
