"""SIGTERM with --enable_jit_checkpoint: all ranks stop together at the next place where a checkpoint is whole.

transformers lets each rank decide alone, and only between steps: it would first wait for a server that the same signal
has ended. Under DeepSpeed it can also save a step's weights under the number of the step before.
"""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from swift_omni_grpo.errors import Preempted, ServerFault
from swift_omni_grpo.utils.events import SIGTERM_FILE
from swift_omni_grpo.utils.host import patch, seam, wrap


class Preemption:
    def __init__(self, trainer: Any) -> None:
        self._manager: Any = None
        if getattr(trainer.args, "enable_jit_checkpoint", False):
            callback = trainer.pop_callback(seam("transformers.trainer_jit_checkpoint:JITCheckpointCallback"))
            self._manager = callback.jit_manager
            self._manager.kill_wait = 0
            loaders_outlive_sigterm()

    @property
    def requested(self) -> bool:
        """On this rank."""
        return self._manager is not None and self._manager.is_checkpoint_requested

    def check(self) -> None:
        """Raises on all ranks once any has had the signal. All ranks must call it."""
        if self._manager is not None and any(gather_object([self.requested])):
            raise Preempted

    def interrupt(self) -> None:
        """Ends a wait for vLLM as a fault would, which the other ranks then hear of."""
        if self.requested:
            raise ServerFault("the job is being pre-empted")

    @contextlib.contextmanager
    def watching(self, folder: Path | None) -> Iterator[None]:
        """Without the flag SIGTERM ends the process at once, as ever, but leaves a trace in `folder`."""
        with contextlib.ExitStack() as stack:
            if self._manager is not None:
                stack.callback(signal.signal, signal.SIGTERM, self._manager._original_sigterm_handler or signal.SIG_DFL)
            elif folder and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback((folder / SIGTERM_FILE).unlink, missing_ok=True)
                # A handler in Python would not run while the main thread waits in a collective.
                trace = stack.enter_context((folder / SIGTERM_FILE).open("w"))
                faulthandler.register(signal.SIGTERM, trace, all_threads=False, chain=True)
                stack.callback(faulthandler.unregister, signal.SIGTERM)
                _forks_leave_no_trace()
            yield


@patch
def loaders_outlive_sigterm() -> None:
    """torch raises in the trainer, wherever it is, once a data loader's worker dies of another process's SIGTERM."""

    def obey_the_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    @wrap("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
    def _(original: Any) -> None:
        original()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_the_trainer, daemon=True).start()


def _forks_leave_no_trace() -> None:
    """A reward may end its own worker processes with SIGTERM."""
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
