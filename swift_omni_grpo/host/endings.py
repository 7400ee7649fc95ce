"""How a `swift` command ends on one of the plugin's errors."""

import os
import sys
import traceback
from pathlib import Path
from types import TracebackType

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.utils.host import patch, seam


@patch
def plain_errors() -> bool:
    """Mends nothing: our errors name their own place and remedy, which pages of frames would bury."""
    program = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve()
    commands = Path(seam("swift:__file__")).resolve().with_name("cli"), Path(__file__).resolve().parents[1] / "tools"
    if not any(map(program.is_relative_to, commands)):
        return False  # a user's own program keeps its tracebacks
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        if isinstance(error, OmniGRPOError) and os.environ.get("LOG_LEVEL", "").upper() != "DEBUG":
            # On a line of its own: a progress bar may have left one unfinished.
            sys.stderr.write("\n" + "".join(traceback.format_exception_only(error)))
        else:
            usual(kind, error, frames)

    sys.excepthook = report
    return True
