"""Samples a training rollout in the background, and scores it part by part as its groups arrive."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather
from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards.background import StartedGroup
from swift_omni_grpo.rewards.scoring import Findings

_POLL = 0.02


class OverlappedRollout:
    """One rollout, from its sync to its rewards. All ranks must make every call.

    A rank's samples keep their places, in units of whole groups and whole micro-batches. A part is the same number of
    units on every rank, so all ranks run the same collectives.
    """

    def __init__(self, trainer: GRPOTrainer, rows: list[Any], unit: int) -> None:
        """Sync the weights, and start sampling `rows`."""
        self._trainer, self._backend = trainer, trainer.backend
        backend, size, group = self._backend, len(rows), trainer.num_generations
        if trainer.template.truncation_strategy == "raise":
            rows = trainer.resample_encode_failed_inputs(rows)
        with backend.phase("decode"):
            asked = trainer.groups.with_readable_media(trainer.to_samples(rows))
        trainer.media.prefetch()
        with backend.phase("rollout"):
            self.samples: list[OmniSample] = backend.with_ids(asked)
            if trainer._last_loaded_step != backend.step:
                trainer._move_model_to_vllm()
                trainer._last_loaded_step = backend.step
            requests = trainer.samples2requests(self.samples)
            self._arrivals = trainer.rollouts.stream(requests, trainer.request_config, trainer.placeholders.ids)
        by_group = itertools.groupby(range(size), lambda at: (backend.rank * size + at) // group)
        self._groups = [list(places) for _, places in by_group]  # a group may reach over to another rank
        self._units = [range(start, start + unit) for start in range(0, size, unit)]  # that are yet to be scored
        self._answered: set[int] = set()
        self._started: dict[int, StartedGroup] = {}  # by the place of its first sample
        self._findings = Findings()
        self._scores: dict[int, torch.Tensor] = {}  # by place, as the rewards gave them

    @property
    def is_scored(self) -> bool:
        return not self._units

    def poll(self, seconds: float = 0) -> None:
        """Take the groups that have arrived, and start their background rewards. Wait up to `seconds` for any."""
        trainer = self._trainer
        if self._arrivals.has_ended:
            return time.sleep(seconds)
        outputs = self._arrivals.poll(seconds)
        for place, output in outputs.items():
            (self.samples[place],) = trainer._postprocess_rollout_outputs([self.samples[place]], [output])
        if self._arrivals.has_ended:
            with self._backend.phase("rollout"):
                trainer.rollouts.end_stream(list(outputs.values()))
                self.samples = trainer.groups.finish(trainer._with_failures_settled(self.samples))
        places = range(len(self.samples)) if self._arrivals.has_ended else outputs
        self._answered.update(place for place in places if not self.samples[place].rollout_failure)
        for group in self._groups if trainer.scoring.has_background else ():
            if self._answered.issuperset(group) and not self._has_started(group[0]):
                self._started[group[0]] = trainer.scoring.start([self.samples[at] for at in group], trainer.state)

    def _has_started(self, place: int) -> bool:
        # A group that has started is still replaced if another rank's share of it has failed.
        return place in self._started and self._started[place].request_id == self.samples[place].request_id

    def next_part(self) -> tuple[list[int], torch.Tensor]:
        """Wait until every rank has a unit to score, and score as many as all have.

        Returns the places of this rank's samples, and all ranks' rewards for the part, as (completions, functions).
        """
        trainer, backend = self._trainer, self._backend
        with backend.phase("rollout"):
            self._wait_for(self._has_arrived)
        with backend.phase("reward"):
            units = self._wait_for(lambda unit: self._has_arrived(unit) and self._has_background_scores(unit))
            self._units = [unit for unit in self._units if unit not in units]
            places = [place for unit in units for place in unit]
            samples = [self.samples[place] for place in places]
            stock = functools.partial(GRPOTrainer._compute_rewards_per_func, trainer, samples)
            started = [self._started[place] for place in places if place in self._started]
            scores = trainer.scoring.call(samples, trainer._given_rewards(stock), self._findings, started)
            self._scores |= zip(places, scores.split(len(places))[backend.rank], strict=True)
            return places, trainer._keep_scores(samples, trainer.scoring.filled(scores, samples))

    def conclude(self) -> torch.Tensor:
        """Score whatever is left, and return all ranks' rewards for the whole rollout, as (completions, functions)."""
        trainer = self._trainer
        while not self.is_scored:
            self.next_part()
        with self._backend.phase("reward"):
            scores = gather(torch.stack([self._scores[place] for place in range(len(self.samples))]))
            return trainer._keep_scores(self.samples, trainer.scoring.conclude(self.samples, scores, self._findings))

    def _has_arrived(self, unit: range) -> bool:
        return self._answered.issuperset(unit)

    def _has_background_scores(self, unit: range) -> bool:
        return all(self._started[place].has_finished() for place in unit if place in self._started)

    def _wait_for(self, is_ready: Callable[[range], bool]) -> list[range]:
        """Wait until every rank has a unit that is ready, and return as many of this rank's as all have."""
        while True:
            ready = list(filter(is_ready, self._units))
            count = min(self._backend.gather([len(ready)]))
            # The last part waits for the rollout's end, so that every fault is settled before it.
            if count and (count < len(self._units) or self._arrivals.has_ended):
                return ready[:count]
            self._backend.stop_if_preempted()
            self._backend.tick()  # the servers and the rewards have deadlines of their own
            self.poll(_POLL)
