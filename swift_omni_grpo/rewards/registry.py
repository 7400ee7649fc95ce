"""Turns a function of one completion into a reward that `--reward_funcs` can name."""

import asyncio
import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.utils.wording import suggestion

Function = TypeVar("Function", bound=Callable[..., Any])
Outcome = float | None | BaseException


@dataclass(frozen=True)
class Reward:
    """A named reward function of one sample, which takes the completion first, then data set columns by name."""

    name: str
    function: Callable[..., Any]
    background: bool = False  # whether it may run on another thread, while the model trains

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @property
    def required_columns(self) -> tuple[str, ...]:
        return required_parameters(inspect.signature(self.function))

    def score(self, completions: Sequence[str], columns: Mapping[str, Any]) -> list[float | None]:
        """Return a score for each completion. If rows raise, the others are still scored first; see `_scores`."""
        outcomes: list[Outcome] = []
        for text, row in self._rows(completions, columns):
            try:
                outcomes.append(self._number(self.function(text, **row)))
            except Exception as error:
                outcomes.append(error)
        return _scores(outcomes)

    async def score_async(self, completions: Sequence[str], columns: Mapping[str, Any]) -> list[float | None]:
        """Return what `score` does, for an async function. The completions are scored concurrently."""

        async def one(text: str, row: Mapping[str, Any]) -> float | None:
            return self._number(await self.function(text, **row))

        rows = self._rows(completions, columns)
        return _scores(await asyncio.gather(*(one(text, row) for text, row in rows), return_exceptions=True))

    def _rows(self, completions: Sequence[str], columns: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        require_columns(self.name, self.required_columns, "rows", columns)
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        wanted = list(columns) if takes_all else [p.name for p in parameters if p.name in columns]
        for index, text in enumerate(completions):
            # Columns are lists; anything else, such as trainer_state, belongs to the whole batch.
            yield text, {k: columns[k][index] if isinstance(columns[k], list) else columns[k] for k in wanted}

    def _number(self, value: object) -> float | None:
        if value is None or hasattr(value, "__float__"):
            return None if value is None else float(value)
        raise ConfigError(
            f"The reward {self.name} returned {value!r}. It scores one completion at a time: "
            "return one number, or None for no score."
        )


def required_parameters(signature: inspect.Signature) -> tuple[str, ...]:
    """Return the names of the parameters without a default, after the first, which takes the completions."""
    parameters = list(signature.parameters.values())[1:]
    return tuple(p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))


def require_columns(name: str, needed: Iterable[str], rows: str, columns: Collection[str]) -> None:
    """Raise ConfigError if `columns` lacks one that the reward `name` needs. `rows` names the data in the message."""
    for column in needed:
        if column not in columns:
            nearest = difflib.get_close_matches(column, columns, n=1)
            example = f""", as in --columns '{{"{nearest[0]}": "{column}"}}'""" if nearest else " with --columns"
            raise ConfigError(
                f"The reward {name} needs the column {column!r}, but the {rows} have only "
                f"{', '.join(sorted(columns))}. Add that column, or rename one{example}."
            )


def _scores(outcomes: Sequence[Outcome]) -> list[float | None]:
    """Return the scores, or raise the first exception among them.

    The exception carries its row's position as `omni_row_index`, and all the scores as `omni_scores`.
    """
    scores = [None if isinstance(outcome, BaseException) else outcome for outcome in outcomes]
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, BaseException):
            vars(outcome).update(omni_row_index=index, omni_scores=scores)
            raise outcome
    return scores


_rewards: dict[str, Reward] = {}
_subscribers: list[Callable[[Reward], None]] = []


@overload
def reward(function: Function, /) -> Function: ...
@overload
def reward(
    function: str | None = None, /, *, name: str | None = None, background: bool = False
) -> Callable[[Function], Function]: ...
def reward(function: Any = None, /, *, name: str | None = None, background: bool = False) -> Any:
    """Register `function(completion, column, ...)` under its own name, or under `name`.

    The function comes back unchanged. Defining a name again replaces the reward, as a notebook needs. With
    `background`, an async function runs on a background thread, and so goes on while the model trains.
    """
    if not callable(function):
        return functools.partial(reward, name=name or function, background=background)
    entry = Reward(name or function.__name__, function, background)
    if background and not entry.is_async:
        raise ConfigError(
            f"The reward {entry.name} is to run in the background, so it must be an `async def`. "
            "Call code that blocks with `await asyncio.to_thread(...)`."
        )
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


def names() -> list[str]:
    """Return the names of the built-in rewards, and of every `@reward` function defined so far."""
    return sorted(_rewards)


def lookup(name: str) -> Reward:
    """Return the reward called `name`, or raise ConfigError with the nearest name."""
    if name in _rewards:
        return _rewards[name]
    hint = suggestion(name, _rewards, f"The rewards are {', '.join(names())}.")
    raise ConfigError(f"There is no reward named {name!r}. {hint} For one of your own, load the file that defines it.")


def is_built_in(name: str) -> bool:
    """Return whether `name` is one of this package's rewards, and no user's function has replaced it."""
    return name in _rewards and (_rewards[name].function.__module__ or "").startswith("swift_omni_grpo.rewards.")
