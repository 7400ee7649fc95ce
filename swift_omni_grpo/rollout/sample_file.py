"""Writes `samples.jsonl`, which holds a bounded number of groups from across a run, and always the latest."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from swift_omni_grpo.utils.events import append_record
from swift_omni_grpo.utils.processes import is_alive

FILE = "samples.jsonl"
FORMAT = 1
_PARTS = 24


class SampleFile:
    """The writer of `samples.jsonl`. Each group overwrites the one before it, unless that one was due to be kept."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / FILE
        self._kept: int | None = None  # bytes that stay
        self._due = 0
        self._writer = {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}

    def write(self, step: int, max_steps: int, group: Mapping[str, Any]) -> None:
        if self._kept is None:  # an earlier run's lines stay, but for one that a crash cut off
            self._kept = self.path.read_bytes().rfind(b"\n") + 1 if self.path.exists() else 0
        if self.path.exists() and self.path.stat().st_size > self._kept:
            os.truncate(self.path, self._kept)
        append_record(self.path, {"format": FORMAT, "step": step, **group, "writer": self._writer})
        if step >= self._due:
            self._kept = self.path.stat().st_size
            # Doubling at first, so that a long run has something to compare soon.
            self._due = step + min(step, max(-(-max_steps // _PARTS), 1))


def writer_is_alive(record: Mapping[str, Any]) -> bool | None:
    """Return whether the trainer that wrote `record` still runs, or None if this machine cannot tell."""
    try:
        writer = record["writer"]
        if writer["machine"] != _machine():
            return None
        process = psutil.Process(writer["pid"])
        return is_alive(process) and abs(process.create_time() - writer["started"]) < 60  # the clock may be adjusted
    except psutil.NoSuchProcess:
        return False
    except (KeyError, TypeError, ValueError, psutil.AccessDenied):
        return None


def _machine() -> str:
    """Return the host name and the PID namespace, since containers may share a name without sharing processes."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.stat().st_ino if namespace.exists() else ''}"
