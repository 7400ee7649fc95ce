"""Turns the plugin on.

This module imports little, because the upstream libraries' cache folders must be set before they are imported.
"""

import functools
import os
import sys
import traceback
from pathlib import Path
from types import TracebackType

from swift_omni_grpo.errors import OmniGRPOError, UpstreamError
from swift_omni_grpo.utils import caches, upstream, versions
from swift_omni_grpo.utils.secrets import redact


@functools.cache
def install() -> None:
    """Make ms-swift use the plugin in this process. Calling it again does nothing."""
    _shorten_our_errors(Path(upstream.resolve("swift:__file__")).resolve().with_name("cli"))
    if folder := caches.leave_read_only_home():
        upstream.resolve("swift.utils:get_logger")().warning(
            f"The home folder is read-only, so caches go to {folder}. To keep them, or to use ModelScope's models "
            "in the home folder, set XDG_CACHE_HOME and MODELSCOPE_CACHE."
        )
    try:
        from swift_omni_grpo.patches.secrets import redacted_output, unstored_secrets
        from swift_omni_grpo.startup import hook_into_swift
    except ImportError as error:  # as under ms-swift 3
        raise UpstreamError(f"swift-omni-grpo cannot use this ms-swift: {error}. {versions.INSTALL_TESTED}") from error
    redacted_output()
    unstored_secrets()
    hook_into_swift()


def _shorten_our_errors(commands: Path) -> None:
    """Print the plugin's errors without a traceback, in ms-swift's commands and in the plugin's own tools.

    Their messages name the place and the remedy, which pages of frames would bury. A user's program keeps its frames.
    """
    program, usual = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve(), sys.excepthook

    def report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, OmniGRPOError) and os.environ.get("LOG_LEVEL", "").upper() != "DEBUG":
            # On a line of its own: a progress bar may have left one unfinished.
            sys.stderr.write("\n" + redact("".join(traceback.format_exception_only(error))))
        else:
            usual(kind, error, frames)

    if program.is_relative_to(commands) or program.is_relative_to(Path(__file__).resolve().with_name("tools")):
        sys.excepthook = report
