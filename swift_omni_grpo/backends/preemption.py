"""Notes SIGTERM, so that all ranks can stop together at the next place where a checkpoint is whole.

transformers' own handler lets each rank decide alone, and only between steps: it would first wait for a server that the
same signal has ended. Under DeepSpeed it can also save a step's weights under the number of the step before.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from swift_omni_grpo.patches.data_loading import loaders_outlive_sigterm
from swift_omni_grpo.utils.events import SIGTERM_FILE


class Preemption:
    """Records whether this rank has received SIGTERM. If `saves` is False, the signal ends the process at once."""

    def __init__(self, saves: bool) -> None:
        self.saves, self.requested = saves, False

    @contextlib.contextmanager
    def handling(self, trace_folder: Path | None) -> Iterator[None]:
        """Handle SIGTERM during a run. If the signal ends the process, its stacks are left in `trace_folder`."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "requested", False)
            if self.saves and threading.current_thread() is threading.main_thread():
                loaders_outlive_sigterm()
                usual = signal.signal(signal.SIGTERM, functools.partial(self._note, os.getpid()))
                stack.callback(signal.signal, signal.SIGTERM, usual or signal.SIG_DFL)
            elif trace_folder and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                trace_folder.mkdir(parents=True, exist_ok=True)
                stack.callback((trace_folder / SIGTERM_FILE).unlink, missing_ok=True)
                trace = stack.enter_context((trace_folder / SIGTERM_FILE).open("w"))
                # A handler in Python would not run while the main thread waits in a collective. All threads are
                # traced, since the signal may reach one that has no Python stack, and nothing would be written.
                faulthandler.register(signal.SIGTERM, trace, all_threads=True, chain=True)
                stack.callback(faulthandler.unregister, signal.SIGTERM)
                # A reward may end its own worker processes with SIGTERM.
                os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
            yield

    def _note(self, trainer_pid: int, *_: object) -> None:
        if os.getpid() != trainer_pid:  # a reward's forked worker, which its pool ends with this signal
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self.requested = True
