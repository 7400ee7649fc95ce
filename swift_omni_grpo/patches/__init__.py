"""The mends of the hosts' faults, and the list of them all. Importing one applies nothing."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from swift_omni_grpo.models import SPECS, ModelSpec

_outcomes: dict[str, bool] = {}


@dataclass(frozen=True)
class Patch:
    """Calling it applies it, once. Its function gets the target, and returns False where the host is already right."""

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
        return list(dict.fromkeys(self.target.format(spec=spec) for spec in SPECS if self.applies_to(spec))) or [
            self.target
        ]

    def applies_to(self, spec: ModelSpec) -> bool:
        return self.name in spec.patches

    def __call__(self, *args: Any) -> None:
        if self.name not in _outcomes:
            _outcomes[self.name] = {self.function(target, *args) for target in self.targets} != {False}


def patch(target: str, seen_in: str, until: str, thread: str = "") -> Callable[[Callable[..., bool | None]], Patch]:
    return lambda function: Patch(function, target, seen_in, until, thread)


def applied() -> list[str]:
    return [name for name, outcome in _outcomes.items() if outcome]


def every_patch() -> list[Patch]:
    modules = [import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return list(dict.fromkeys(one for module in modules for one in vars(module).values() if isinstance(one, Patch)))
