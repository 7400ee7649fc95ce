"""Reads another process's Python stacks, even while one of its threads holds the GIL."""

import contextlib
import faulthandler
import functools
import os
import re
import signal
import tempfile
import threading
import time
from typing import TextIO

import psutil

_SIGNAL = signal.SIGUSR2  # SLURM scripts use SIGUSR1
_PREFIX = "omni-grpo-stacks-"
_WAIT = 1.0


def answer_stack_requests() -> None:
    """Let `read_stacks` work on this process. The file has no name, so nothing is left behind."""
    _listen(os.getpid())


@functools.cache  # by process, since a fork inherits the descriptors but not the thread
def _listen(pid: int) -> None:
    requests, pipe = os.pipe()
    descriptor, path = tempfile.mkstemp(prefix=f"{_PREFIX}{pid}-{pipe}-")
    os.unlink(path)

    def answer() -> None:
        while os.read(requests, 4096):
            faulthandler.dump_traceback(descriptor, all_threads=True)  # under the GIL, so no frame moves

    threading.Thread(target=answer, name="stacks", daemon=True).start()
    faulthandler.register(_SIGNAL, descriptor, all_threads=True)


def read_stacks(pid: int, *, doomed: bool = False) -> str:
    """Return the Python stacks of the process `pid`, or the reason why they cannot be read.

    It never raises, since it runs while a fault is being reported.

    Only a signal gets past a held GIL, but its handler can crash on the frames of a thread that is running
    (CPython #116008). So it is the last resort, for a `doomed` process: one that is about to be ended.
    """
    try:
        if psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return "The process is stopped by a signal or a debugger, so it cannot write its stacks.\n"
        if (files := _find_files(pid)) is None:
            return "The process does not offer its stacks.\n"
        with open(files[0], errors="replace") as answers, open(files[1], "r+b", buffering=0) as pipe:
            answers.seek(0, os.SEEK_END)
            os.set_blocking(pipe.fileno(), False)
            pipe.write(b"?")
            if text := _await_answer(answers):
                return text
            if not doomed:
                return "The process did not answer: it is frozen, or a thread holds the GIL.\n"
            os.kill(pid, _SIGNAL)
            return _await_answer(answers) or "The process did not answer.\n"
    except (OSError, psutil.Error) as error:
        return f"The stacks could not be read: {error}\n"


def _find_files(pid: int) -> tuple[str, str] | None:
    """Return the paths of the file to which a process writes its stacks, and of the pipe that requests them."""
    folder = f"/proc/{pid}/fd"
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # closed since the listing
            if found := re.search(rf"{_PREFIX}{pid}-(\d+)-", os.readlink(f"{folder}/{name}")):
                return f"{folder}/{name}", f"{folder}/{found[1]}"
    return None


def _await_answer(answers: TextIO) -> str:
    text, deadline = "", time.monotonic() + _WAIT
    while time.monotonic() < deadline:
        time.sleep(0.1)
        more = answers.read()
        if text and not more:
            break
        text += more
    return text
