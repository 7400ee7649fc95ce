"""The patches for faults in upstream libraries, and their registry. Importing a patch does not apply it."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from swift_omni_grpo.models import SPECS, ModelSpec
from swift_omni_grpo.utils.upstream import wrap

Original = Callable[..., Any]  # the upstream function that a wrapper stands in for

_outcomes: dict[str, bool] = {}


@dataclass(frozen=True)
class Patch:
    """A fix for one upstream fault. Calling it applies it, once.

    Its function receives the target, and returns False if the installed library does not have the fault.
    """

    function: Callable[..., bool | None]  # its docstring begins with the fault
    target: str  # 'module:name'. With {spec.…}, one for each ModelSpec that lists the patch
    seen_in: str
    until: str  # when it can go
    thread: str = ""  # on GitHub, as owner/repository#number

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def targets(self) -> list[str]:
        """Return the target filled in for each ModelSpec that lists this patch, or as it is if none does."""
        filled = [self.target.format(spec=spec) for spec in SPECS if self.applies_to(spec)]
        return list(dict.fromkeys(filled)) or [self.target]

    def applies_to(self, spec: ModelSpec) -> bool:
        return self.name in spec.patches

    def __call__(self, *args: object) -> None:
        if self.name not in _outcomes:
            _outcomes[self.name] = {self.function(target, *args) for target in self.targets} != {False}


def patch(target: str, seen_in: str, until: str, thread: str = "") -> Callable[[Callable[..., bool | None]], Patch]:
    """Return a decorator that makes a `Patch` of a function. The arguments are `Patch`'s fields."""
    return lambda function: Patch(function, target, seen_in, until, thread)


def wrapping(target: str, seen_in: str, until: str, thread: str = "") -> Callable[[Callable[..., Any]], Patch]:
    """Return a decorator that makes a `Patch` of a wrapper, which is then called in the place of `target`.

    The wrapper receives the original function, and then the call's arguments.
    """
    as_patch = patch(target, seen_in, until, thread)
    return lambda wrapper: as_patch(functools.wraps(wrapper)(lambda filled: wrap(filled)(wrapper)))


def applied() -> list[str]:
    """Return the names of the patches that have taken effect in this process."""
    return [name for name, outcome in _outcomes.items() if outcome]


def every_patch() -> list[Patch]:
    """Import every module of this package, and return all the patches in them."""
    modules = [import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return list(dict.fromkeys(one for module in modules for one in vars(module).values() if isinstance(one, Patch)))
