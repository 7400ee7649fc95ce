"""Starts and ends child processes, so that none outlives the process that started it."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from swift_omni_grpo.errors import DeadlineExceeded, OmniGRPOError
from swift_omni_grpo.utils.caches import leave_read_only_home

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_STOP = signal.SIGUSR2  # tells `_supervise` to end its command; SIGTERM may come from a job scheduler
_PREEMPTION_GRACE = 900.0  # seconds from SIGTERM, for a checkpoint


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def start_helper(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a helper process that Ctrl-C and a job scheduler's SIGTERM do not end, since a checkpoint may need it.

    The helper must end by itself when its owner does.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # inherited, so it holds from the first instant
    try:
        return subprocess.Popen(command, start_new_session=True, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def swift_command(*arguments: str | Path) -> list[str]:
    """Return the command that runs this interpreter's `swift` program, whatever is on PATH."""
    return [sys.executable, "-m", "swift.cli.main", *map(str, arguments)]


def log_tail(log: Path) -> str:
    """Return the last 12 lines of a log, without the frames of its tracebacks."""
    frames = r'Traceback \(most recent call last\):\n|  File ".*\n(    .*\n)*'
    text = re.sub(frames, "", log.read_text(errors="replace"))
    return "\n".join([line for line in text.splitlines() if line.strip()][-12:])


def kill_all(processes: Iterable[psutil.Process], grace: float = 0) -> None:
    """End these processes, frozen ones too. psutil checks that no id has passed to another process."""
    processes = list(processes)
    for signal_number, timeout in ((signal.SIGTERM, grace), (signal.SIGKILL, 5)):
        if not timeout:
            continue
        _signal_all(processes, signal_number)
        deadline = time.monotonic() + timeout
        # Not psutil.wait_procs: it would reap a child whose exit code its owner still wants.
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)


def _signal_all(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class Downloads:
    """Tells when a process and its descendants have written another megabyte, as a model's download does."""

    def __init__(self, pid: int) -> None:
        self._pid, self._mark = pid, 0

    def advanced(self) -> bool:
        """Return whether they have written a megabyte since this was last true."""
        written = 0
        with contextlib.suppress(psutil.Error, OSError):  # one has just ended; the next look counts again
            for process in (psutil.Process(self._pid), *descendants(self._pid)):
                written += process.io_counters().write_chars if hasattr(process, "io_counters") else 0
        if written < self._mark + (1 << 20):
            return False
        self._mark = written
        return True


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process exists and is no zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid: int) -> list[psutil.Process]:
    """Return all processes below `pid`, or none if it has ended."""
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


class Child:
    """Runs a command in its own session, and ends all of its processes when it is stopped or this process dies."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        cwd: str | Path | None = None,
    ) -> None:
        self._log, self.is_preempted = log, False
        with log.open("ab") if log else contextlib.nullcontext() as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(os.getpid()), *command],
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def finish(self, what: str, timeout: float | None = None) -> None:
        """Wait for the command to end, or stop it after `timeout` seconds. Raise an error about `what` if it failed."""
        try:
            code = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise DeadlineExceeded(f"{what} took more than {timeout:g} s. {self._last_output()}") from None
        finally:
            self.stop()
        if code:
            raise OmniGRPOError(f"{what} failed with code {code}. {self._last_output()}")

    def _last_output(self) -> str:
        return f"The end of {self._log}:\n{log_tail(self._log)}" if self._log else "Its output is above."

    def members(self) -> list[psutil.Process]:
        """Return the command's living processes."""
        return [process for process in descendants(self.process.pid) if is_alive(process)]

    def listening_ports(self) -> set[int]:
        """Return the TCP ports on which the command's processes listen."""
        ports: set[int] = set()
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                ports |= {c.laddr.port for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
        return ports

    def preempt(self) -> None:
        """Send SIGTERM to all of the command's processes, and leave them time to save a checkpoint."""
        self.is_preempted = True
        self.process.terminate()

    def stop(self) -> None:
        """End all of the command's processes, and wait for them."""
        self.process.send_signal(_STOP)
        self.process.wait()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _supervise(owner: int, command: Sequence[str]) -> int:
    """Run `command`, adopt its orphans, and end them all once it ends, we are told to, or `owner` dies."""
    received: set[int] = set()
    for number in (signal.SIGTERM, _STOP):
        signal.signal(number, lambda number, _: received.add(number))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    leave_read_only_home()  # before the command imports anything
    child = subprocess.Popen(command)
    while child.poll() is None and not received and os.getppid() == owner:
        time.sleep(0.1)
    if received == {signal.SIGTERM}:  # a trainer that is saving outlives the processes that started it
        give_up = time.monotonic() + _PREEMPTION_GRACE
        _signal_all(descendants(os.getpid()), signal.SIGTERM)
        while _STOP not in received and time.monotonic() < give_up and any(map(is_alive, descendants(os.getpid()))):
            time.sleep(0.1)
    kill_all(descendants(os.getpid()), grace=3)
    kill_all(descendants(os.getpid()))  # any that were started meanwhile
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_supervise(int(sys.argv[1]), sys.argv[2:]))
