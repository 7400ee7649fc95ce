"""Turns a function of one completion into a reward that `--reward_funcs` can name."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from swift_omni_grpo.errors import ConfigError

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Reward:
    """A per-sample function: the completion first, then data set columns by name."""

    name: str
    function: Callable[..., Any]

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    def score(self, completions: Sequence[str], columns: Mapping[str, Any]) -> list[float | None]:
        return [self._number(self.function(text, **row)) for text, row in self._rows(completions, columns)]

    async def score_async(self, completions: Sequence[str], columns: Mapping[str, Any]) -> list[float | None]:
        calls = [self.function(text, **row) for text, row in self._rows(completions, columns)]
        return [self._number(value) for value in await asyncio.gather(*calls)]

    def _rows(self, completions: Sequence[str], columns: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in columns:
                raise ConfigError(
                    f"The reward {self.name} needs the column {parameter.name!r}, but the rows have only "
                    f"{', '.join(sorted(columns))}. Add that column, or rename one with --columns."
                )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        wanted = list(columns) if takes_all else [p.name for p in named if p.name in columns]
        for index, text in enumerate(completions):
            # Columns are lists; anything else, such as trainer_state, belongs to the whole batch.
            yield text, {k: columns[k][index] if isinstance(columns[k], list) else columns[k] for k in wanted}

    def _number(self, value: Any) -> float | None:
        if value is None:
            return None
        if not hasattr(value, "__float__"):
            raise ConfigError(
                f"The reward {self.name} returned {value!r}. It scores one completion at a time: "
                "return one number, or None for no score."
            )
        return float(value)


_rewards: dict[str, Reward] = {}
_subscribers: list[Callable[[Reward], None]] = []


@overload
def reward(function: Function, /) -> Function: ...
@overload
def reward(function: str | None = None, /, *, name: str | None = None) -> Callable[[Function], Function]: ...
def reward(function: Any = None, /, *, name: str | None = None) -> Any:
    """Register `function(completion, column, ...)` under its own name, or under `name`.

    The function comes back unchanged. Defining a name again replaces the reward, as a notebook needs.
    """
    if not callable(function):
        return lambda later: _register(later, name or function)
    return _register(function, name)


def _register(function: Function, name: str | None) -> Function:
    entry = Reward(name or function.__name__, function)
    if not inspect.signature(function).parameters:
        raise ConfigError(f"The reward {entry.name} takes no argument. Its first must be the completion.")
    _rewards[entry.name] = entry
    for subscriber in _subscribers:
        subscriber(entry)
    return function


def subscribe(subscriber: Callable[[Reward], None]) -> None:
    """Call `subscriber` with every reward, past and future, so that plugin files may load in any order."""
    _subscribers.append(subscriber)
    for entry in _rewards.values():
        subscriber(entry)
