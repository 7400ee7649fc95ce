"""Named patches that apply once, and fail at start-up when their target is gone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from swift_omni_grpo.errors import HostError
from swift_omni_grpo.utils.versions import INSTALL_TESTED

_outcomes: dict[str, bool] = {}


@dataclass(frozen=True)
class Patch:
    """Calling it applies it, once. Its function returns False where the host is already right."""

    name: str
    function: Callable[[], bool | None]

    def __call__(self) -> None:
        if self.name not in _outcomes:
            _outcomes[self.name] = self.function() is not False


def patch(function: Callable[[], bool | None]) -> Patch:
    """Declare a patch. The function's docstring gives the fault, the versions, and when it can go."""
    return Patch(function.__name__.replace("_", "-"), function)


def applied() -> list[str]:
    return [name for name, outcome in _outcomes.items() if outcome]


def seam(path: str) -> Any:
    """Resolve 'module:attribute.attribute' in the host."""
    module, _, attributes = path.partition(":")
    try:
        return functools.reduce(getattr, filter(None, attributes.split(".")), import_module(module))
    except (ImportError, AttributeError) as error:
        raise HostError(f"swift-omni-grpo needs {path}, which is missing here ({error}). {INSTALL_TESTED}") from error


def replace(path: str, value: Any) -> None:
    """Rebind a name that must already exist."""
    seam(path)
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    setattr(seam(f"{module}:{owner}"), name, value)


def wrap(path: str) -> Callable[[Callable[..., Any]], None]:
    """Decorator: put `wrapper(original, *args, **kwargs)` in the place of a host function or method."""

    def decorate(wrapper: Callable[..., Any]) -> None:
        original = seam(path)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        replace(path, wrapped)

    return decorate
