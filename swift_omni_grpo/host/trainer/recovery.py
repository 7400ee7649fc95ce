"""Brings the run back after a server fault, on all ranks together, or saves it and stops."""

import time
from typing import Any

from swift.utils import get_logger

from swift_omni_grpo.errors import ConfigError, RecoveryFailed, ServerFault
from swift_omni_grpo.host.link import CollectiveStuck
from swift_omni_grpo.host.trainer.ranks import together
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog

logger = get_logger()


class Recovery:
    def __init__(self, trainer: Any, settings: Settings, events: EventLog) -> None:
        self._trainer, self._settings, self._events = trainer, settings, events
        self._in_a_row = 0
        self.total = 0

    def succeeded(self) -> None:
        """A rollout came through."""
        self._in_a_row = 0

    def reconnect(self, phase: str, fault: ServerFault) -> None:
        """Returns with the servers attached and holding no weights of ours."""
        trainer, started = self._trainer, time.monotonic()
        step = trainer.state.global_step
        cause = f"In phase {phase} of step {step + 1}, {fault}"
        if isinstance(fault, CollectiveStuck):
            raise RecoveryFailed(f"{cause}. This device can save nothing; resume from the last checkpoint.") from fault
        trainer.preemption.check()
        self._events.record("fault", step=step, phase=phase, cause=str(fault))
        self._in_a_row += 1
        try:
            if self._in_a_row > self._settings.max_recoveries:
                raise RecoveryFailed(f"It has failed {self._in_a_row} times in a row (OMNI_GRPO_MAX_RECOVERIES)")
            logger.warning(
                f"{cause}\nWaiting up to {self._settings.recovery_timeout:g} s for it to return. "
                "`omni-grpo serve` restarts by itself; restart a plain `swift rollout` by hand."
            )
            together(lambda: trainer.vllm_client and trainer.vllm_client.reconnect())
        except (RecoveryFailed, ConfigError, ServerFault) as failure:  # ConfigError: it came back with other settings
            trainer.preemption.check()
            checkpoint = trainer.save_resumable_checkpoint()
            self._events.record("gave_up", step=step, cause=str(failure), checkpoint=checkpoint)
            resume = f"Resume with --resume_from_checkpoint {checkpoint}" if checkpoint else "No step had finished"
            raise RecoveryFailed(f"{cause}\n{failure}\n{resume}") from fault
        self.total += 1
        self._events.record("reconnected", step=step, seconds=round(time.monotonic() - started, 1))
        logger.info("The server is back. Sending all weights again.")
