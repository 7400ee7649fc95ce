"""Keeps a data loader's workers alive while a pre-empted trainer saves."""

import os
import signal
import threading
from collections.abc import Callable

from swift_omni_grpo.patches import patch
from swift_omni_grpo.utils.upstream import wrap


@patch("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers", "torch 2.11", "workers can ignore it")
def loaders_outlive_sigterm(target: str) -> None:
    """torch raises in the trainer, wherever it is, once a data loader's worker dies of another process's SIGTERM."""

    def obey_the_trainer() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    @wrap(target)
    def _(original: Callable[..., None]) -> None:
        original()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=obey_the_trainer, daemon=True).start()
