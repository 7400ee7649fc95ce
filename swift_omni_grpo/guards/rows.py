"""Several rows in one message."""

from collections.abc import Sequence

_SHOWN = 3


def some_of(rows: Sequence[str], conjunction: str) -> str:
    """The first few of these descriptions; the event's record has them all."""
    rest = [f"{len(rows) - _SHOWN} more"] if len(rows) > _SHOWN else []
    return f" {conjunction} ".join([*rows[:_SHOWN], *rest])
