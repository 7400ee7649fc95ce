"""Reads another process's Python stacks, even while one of its threads holds the GIL."""

import faulthandler
import functools
import os
import signal
import tempfile
import time

import psutil

_SIGNAL = signal.SIGUSR2  # SLURM scripts use SIGUSR1
_PREFIX = "omni-grpo-stacks-"
_WAIT = 1.0


@functools.cache
def answer_stack_requests() -> int:
    """Let `read_stacks` work on this process. The file has no name, so nothing is left behind."""
    descriptor, path = tempfile.mkstemp(prefix=_PREFIX)
    os.unlink(path)
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)
    return descriptor


def read_stacks(pid: int) -> str:
    """Never raises: it runs while a fault is being reported, and says instead why it has nothing."""
    try:
        if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "The process is stopped by a signal or a debugger, so it cannot write its stacks.\n"
        links = (entry.path for entry in os.scandir(f"/proc/{pid}/fd"))
        path = next((link for link in links if _is_ours(link)), None)
        if path is None:
            return "The process does not offer its stacks.\n"
        with open(path, errors="replace") as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _SIGNAL)
            text, deadline = "", time.monotonic() + _WAIT
            while time.monotonic() < deadline:
                time.sleep(0.1)
                more = file.read()
                if text and not more:
                    break
                text += more
        return text or "The process did not answer.\n"
    except (OSError, psutil.Error) as error:
        return f"The stacks could not be read: {error}\n"


def _is_ours(link: str) -> bool:
    try:
        return _PREFIX in os.readlink(link)
    except FileNotFoundError:  # closed since the listing
        return False
