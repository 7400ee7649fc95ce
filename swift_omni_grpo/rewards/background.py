"""Starts the rewards that run in the background as each group arrives, and keeps their scores until it is scored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from swift.rl_core.grpo_algorithm import compute_rewards_per_func

from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards.guard import BatchReward, Failure, GuardedBatch, Scores, runs_in_background


class StartedGroup:
    """The background rewards' calls on one rank's samples of one group."""

    def __init__(
        self, rewards: Sequence[BatchReward], samples: list[OmniSample], timeout: float | None, trainer_state: object
    ) -> None:
        """Start those of a run's `rewards` that run in the background."""
        self.request_id = samples[0].request_id
        self._indices = [index for index, reward in enumerate(rewards) if runs_in_background(reward)]
        self._batch = GuardedBatch([rewards[index] for index in self._indices], timeout)
        # ms-swift makes a reward's arguments only on its way to calling one.
        compute_rewards_per_func(samples, [self._start], None, "cpu", trainer_state)

    def _start(self, completions: list[str], /, **columns: Any) -> list[float]:
        self._completions, self.has_finished = completions, self._batch.start(completions, columns)
        return [0.0] * len(completions)

    def outcome(self, index: int, first: int) -> tuple[Scores, list[Failure]]:
        """Return the scores and failures of the run's reward `index`, in a batch where this group begins at `first`."""
        own = self._indices.index(index)
        scores = self._batch.score(own, self._completions)
        failures = [failure for failure in self._batch.failures if failure.reward == own]
        return scores, [replace(one, reward=index, rows=tuple(first + row for row in one.rows)) for one in failures]
