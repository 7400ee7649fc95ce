"""Carries an error, with its kind and traceback, from a vLLM worker through the server to the trainer."""

import traceback
from typing import Any

from swift_omni_grpo.errors import OmniGRPOError, ServerFault, SyncError


class RemoteError(OmniGRPOError):
    """The server raised an error that a retry would only repeat."""


_KINDS: dict[str, type[OmniGRPOError]] = {"sync": SyncError, "fault": ServerFault, "other": RemoteError}


def pack_error(error: BaseException, *, fatal: bool = False) -> dict[str, Any]:
    """Return an error as a JSON object. `fatal` says that the engine is of no further use."""
    kind = "fault" if fatal else next((name for name, cls in _KINDS.items() if isinstance(error, cls)), "other")
    ours = isinstance(error, OmniGRPOError)
    message = str(error) if ours else "".join(traceback.format_exception(error)).rstrip()
    return {"kind": kind, "message": message, "fatal": fatal or getattr(error, "fatal", False)}


def unpack_error(packed: dict[str, Any], where: str) -> OmniGRPOError:
    """Return the exception that `pack_error` packed, with `where` before its message."""
    error = _KINDS[packed["kind"]](f"{where}: {packed['message']}")
    error.fatal = packed["fatal"]  # type: ignore[attr-defined]
    return error
