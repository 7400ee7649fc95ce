"""Faults are armed by files in $TEST_FAULTS."""

import os
import signal
import time
from pathlib import Path

FAULTS = Path(os.environ["TEST_FAULTS"])
RANK = os.environ.get("RANK", "0")


def fires(name, keep=False):
    """The fault's value if it is armed; it then disarms, unless `keep`."""
    path = FAULTS / name
    if not path.exists():
        return None
    value = path.read_text() or "armed"
    if not keep:
        path.unlink()
        (FAULTS / f"{name}.fired").write_text(str(time.time()))
    return value


def suffer(how):
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "terminate":
        os.kill(os.getpid(), signal.SIGTERM)
    elif how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif how == "pause":
        (FAULTS / "paused").touch()
        while (FAULTS / "paused").exists():
            time.sleep(0.02)
    elif how == "raise":
        raise RuntimeError("injected failure")
    elif how:
        time.sleep(float(how))
