"""Overrides attributes and environment variables for the duration of a `with` block."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def temporarily(owner: object, /, **attributes: object) -> Iterator[None]:
    """Set attributes of `owner` within the context. Each must exist, so that an upstream rename raises."""
    with contextlib.ExitStack() as undo:
        for name, value in attributes.items():
            getattr(owner, name)
            if name in vars(owner):
                undo.callback(setattr, owner, name, vars(owner)[name])
            else:
                undo.callback(delattr, owner, name)
            setattr(owner, name, value)
        yield


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Replace the whole environment with `variables` within the context."""
    before, variables = dict(os.environ), dict(variables)
    try:
        os.environ.clear()
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
