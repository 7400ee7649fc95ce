"""Finds, before the first rollout, a column that a reward needs and the rows lack."""

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import Any

from swift_omni_grpo.errors import ConfigError


def required_columns(reward: Callable[..., Any]) -> list[str]:
    """A batch function's parameters without a default, after the completions."""
    if registered := getattr(reward, "omni_reward", None):
        return list(registered.required_columns)
    # A decorator may supply arguments itself, so the function inside it says nothing certain.
    parameters = list(inspect.signature(reward, follow_wrapped=False).parameters.values())[1:]
    return [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]


def require_columns(
    name: str, reward: Callable[..., Any], rows: str, columns: Collection[str], supplied: Collection[str]
) -> None:
    """`columns` are those of the `rows`; `supplied` are those that the trainer adds."""
    for column in required_columns(reward):
        if column not in columns and column not in supplied:
            nearest = difflib.get_close_matches(column, columns, n=1)
            example = f""", as in --columns '{{"{nearest[0]}": "{column}"}}'""" if nearest else " with --columns"
            raise ConfigError(
                f"The reward {name} needs the column {column!r}, but the {rows} have only "
                f"{', '.join(sorted(columns))}. Add that column, or rename one{example}."
            )
