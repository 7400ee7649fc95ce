"""Brings the run back after a server fault, on all ranks together, or saves it and stops."""

import time

from swift.utils import get_logger

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import ConfigError, RecoveryFailed, ServerFault
from swift_omni_grpo.rollout.client import GuardedClient
from swift_omni_grpo.weight_sync.link import CollectiveStuck

logger = get_logger()


class Recovery:
    def __init__(self, backend: Backend, client: GuardedClient | None) -> None:
        self._backend, self._client = backend, client
        self._in_a_row = 0
        self.total = 0

    def succeeded(self) -> None:
        """A rollout came through."""
        self._in_a_row = 0

    def reconnect(self, phase: str, fault: ServerFault) -> None:
        """Returns with the servers attached and holding no weights of ours."""
        backend, started = self._backend, time.monotonic()
        step = backend.step
        cause = f"In phase {phase} of step {step + 1}, {fault}"
        if isinstance(fault, CollectiveStuck):
            raise RecoveryFailed(f"{cause}. This device can save nothing; resume from the last checkpoint.") from fault
        backend.stop_if_preempted()
        backend.events.record("fault", step=step, phase=phase, cause=str(fault))
        self._in_a_row += 1
        try:
            if self._in_a_row > backend.settings.max_recoveries:
                raise RecoveryFailed(f"It has failed {self._in_a_row} times in a row (OMNI_GRPO_MAX_RECOVERIES)")
            logger.warning(
                f"{cause}\nWaiting up to {backend.settings.recovery_timeout:g} s for it to return. "
                "`omni-grpo serve` restarts by itself; restart a plain `swift rollout` by hand."
            )
            backend.together(self._client.reconnect if self._client else object)
        except (RecoveryFailed, ConfigError, ServerFault) as failure:  # ConfigError: it came back with other settings
            backend.stop_if_preempted()
            checkpoint = backend.save()
            backend.events.record("gave_up", step=step, cause=str(failure), checkpoint=checkpoint)
            resume = f"Resume with --resume_from_checkpoint {checkpoint}" if checkpoint else "No step had finished"
            raise RecoveryFailed(f"{cause}\n{failure}\n{resume}") from fault
        self.total += 1
        backend.events.record("reconnected", step=step, seconds=round(time.monotonic() - started, 1))
        logger.info("The server is back. Sending all weights again.")
