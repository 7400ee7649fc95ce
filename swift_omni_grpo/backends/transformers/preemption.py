"""SIGTERM with --enable_jit_checkpoint: all ranks stop together at the next place where a checkpoint is whole.

transformers lets each rank decide alone, and only between steps: it would first wait for a server that the same signal
has ended. Under DeepSpeed it can also save a step's weights under the number of the step before.
"""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from accelerate.utils import gather_object
from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.errors import Preempted
from swift_omni_grpo.patches.loader_workers import loaders_outlive_sigterm
from swift_omni_grpo.utils.host import resolve


class Preemption:
    def __init__(self) -> None:
        self._manager: Any = None

    def take_over(self, trainer: GRPOTrainer) -> None:
        if getattr(trainer.args, "enable_jit_checkpoint", False):
            callback = trainer.pop_callback(resolve("transformers.trainer_jit_checkpoint:JITCheckpointCallback"))
            self._manager = callback.jit_manager
            self._manager.kill_wait = 0
            loaders_outlive_sigterm()

    @property
    def requested(self) -> bool:
        return self._manager is not None and self._manager.is_checkpoint_requested

    def check(self) -> None:
        if self._manager is not None and any(gather_object([self.requested])):
            raise Preempted

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """transformers sets its handler before the run, and the callback that would take it back is gone."""
        try:
            yield
        finally:
            if self._manager is not None:
                signal.signal(signal.SIGTERM, self._manager._original_sigterm_handler or signal.SIG_DFL)
