"""Runs each decode in a process that can be killed: a stuck decoder may hold the GIL and ignore SIGTERM."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading

from swift_omni_grpo.errors import MediaError, UpstreamError
from swift_omni_grpo.media.job import Job, to_bytes
from swift_omni_grpo.utils.processes import start_helper

_START_TIMEOUT = 300  # importing torch from a network file system can be slow
_MOST_THREADS = 4


def cores_per_rank() -> int:
    """Return this rank's share of the CPU cores that the process may use."""
    return max(len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def _anonymous_file() -> int:
    """Return the descriptor of a new in-memory file. It calls libc, since conda's Pythons lack os.memfd_create."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"omni-grpo-clip", 1)  # closed on exec
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class Pool:
    """Runs decode jobs, each in a fresh worker that is forked from one long-lived parent process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None

    def start(self) -> socket.socket:
        """Start the workers' parent process unless it is running, and return its control socket without waiting."""
        with self._lock:
            if self._parent is None or self._parent.poll() is not None:
                self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                command = [sys.executable, "-m", "swift_omni_grpo.media.worker", str(theirs.fileno()), str(os.getpid())]
                # No device, and no library threads before the fork.
                env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OPENBLAS_NUM_THREADS": "1"}
                # Each frame needs the same few large buffers; glibc would map and fault them in anew every time.
                env |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
                with theirs:
                    self._parent = start_helper(command, pass_fds=[theirs.fileno()], env=env, stdin=subprocess.DEVNULL)
            return self._control

    def close(self) -> None:
        if self._parent is not None:
            self._parent.kill()
            self._parent.wait()
            self._control.close()

    def run(self, job: Job, timeout: float) -> bytes:
        """Decode a job, and return the serialised Clip or MediaError. The timeout counts from the worker's start."""
        channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Anonymous shared memory: the size of /dev/shm does not limit it, and a crash leaves nothing behind.
        with channel, open(_anonymous_file(), "r+b") as memory:
            pickle.dump((job, min(cores_per_rank(), _MOST_THREADS)), memory)
            memory.flush()
            try:
                with theirs:
                    socket.send_fds(self.start(), [b"j"], [theirs.fileno(), memory.fileno()])
                channel.settimeout(_START_TIMEOUT)
                pid = int(channel.recv(32))
            except (OSError, ValueError) as error:
                raise UpstreamError(
                    f"No media worker started ({error!r}); its own error, if any, is above. "
                    "OMNI_GRPO_MEDIA_ENGINE=false reads media as stock ms-swift does."
                ) from error
            channel.settimeout(timeout)
            try:
                reply = channel.recv(8192)
            except TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                reason = f"it was not read within {timeout:g} s (OMNI_GRPO_DECODE_TIMEOUT)"
                return to_bytes(MediaError(job.name, reason))
            if not reply:
                return to_bytes(MediaError(job.name, "the decoder crashed on it, or ran out of memory"))
            if reply != b"done":
                raise UpstreamError(f"A media worker failed on {job.name}:\n{reply.decode(errors='replace')}")
            memory.seek(0)
            return memory.read()
