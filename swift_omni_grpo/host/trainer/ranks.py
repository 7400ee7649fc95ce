"""Decisions that all ranks must take together."""

from collections.abc import Callable

from accelerate.utils import gather_object

from swift_omni_grpo.errors import OmniGRPOError


def raise_together(error: OmniGRPOError | None) -> None:
    """Raise on every rank if any has an error, so that none is left waiting in a collective."""
    first = next(filter(None, gather_object([error])), None)
    if first is not None:
        raise error or first


def together(action: Callable[[], object]) -> None:
    try:
        action()
    except OmniGRPOError as error:
        raise_together(error)
    else:
        raise_together(None)
