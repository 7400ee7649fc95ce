"""Passes each rollout's statistics, as ms-swift has just logged them, to the warnings on a weak learning signal."""

from typing import Any

from swift.utils import get_logger

from swift_omni_grpo.guards.learning import SignalWatch
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog

logger = get_logger()


class Signals:
    def __init__(self, trainer: Any, settings: Settings, events: EventLog) -> None:
        self._trainer, self._settings, self._events = trainer, settings, events
        self._watch = SignalWatch(trainer.max_completion_length)

    def check(self) -> None:
        trainer = self._trainer
        if not (self._settings.signal_warnings and trainer.model.training):
            return
        metrics = trainer._metrics["train"]
        self._warn("cut_off", self._watch.cut_off(metrics["completions/clipped_ratio"][-1]))
        if trainer.reward_func_names:  # a teacher alone gives no rewards
            self._warn(
                "flat_rewards", self._watch.flat_groups(metrics["frac_reward_zero_std"][-1], metrics["reward"][-1])
            )

    def _warn(self, kind: str, message: str | None) -> None:
        if message:
            logger.warning(message)
            self._events.record("warning", step=self._trainer.state.global_step, kind=kind, message=message)
