"""Hands the training loop a step's micro-batches in the order in which their groups are scored.

The weights do not change until the last has run backward, so that order does not change the gradient.
"""

import statistics
from collections import defaultdict
from typing import Any

import torch
from swift.rlhf_trainers import GRPOTrainer

from swift_omni_grpo.backends.planning import Planner
from swift_omni_grpo.backends.transformers.overlap.rollout import OverlappedRollout
from swift_omni_grpo.backends.transformers.overlap.rules import divides_by_tokens
from swift_omni_grpo.utils.overrides import temporarily

Inputs = dict[str, Any]  # ms-swift's, of one micro-batch


class OverlappedStep:
    """One optimizer step whose passes overlap with its rollout. All ranks must make every call."""

    def __init__(self, trainer: GRPOTrainer, rollout: OverlappedRollout) -> None:
        self._trainer, self._backend, self._rollout = trainer, trainer.backend, rollout
        self._planner = Planner(trainer.template, trainer.backend.device)
        self.inputs: list[Inputs] = []  # so far, in the order in which they are trained on
        self._first_places: list[int] = []  # of each one's samples
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)  # of collating: a value for each micro-batch
        self._has_computed_rows = False
        self._tokens, self._assumed_tokens = 0.0, 0.0
        self._losses: list[torch.Tensor] = []

    def micro_batch(self, number: int) -> Inputs:
        """Return the step's next micro-batch, ready for the loss. It may have to wait for its groups."""
        self._rollout.poll()
        if number == len(self.inputs):
            self._add_part()
        return self.inputs[number]

    @property
    def loss_scale(self) -> float:
        """Return the factor that corrects the loss and its gradient, once every micro-batch has been made.

        A loss that is divided by the rollout's tokens is first divided by an estimate of them.
        """
        return self._assumed_tokens / self._tokens if divides_by_tokens(self._trainer) and self._tokens else 1

    def loss_to_log(self, loss: torch.Tensor) -> torch.Tensor:
        """Return a micro-batch's loss for the log. The last one's is changed so that their sum is the corrected one."""
        self._losses.append(loss)
        is_last = len(self._losses) == self._trainer.args.steps_per_generation
        return loss + (self.loss_scale - 1) * sum(self._losses) if is_last else loss

    def _add_part(self) -> None:
        trainer, backend, rollout = self._trainer, self._backend, self._rollout
        places, scores = rollout.next_part()
        if rollout.is_scored:  # before its passes, since this ends a run whose rewards are broken
            scores = rollout.conclude()
        samples, metrics = [rollout.samples[place] for place in places], defaultdict[str, list[float]](list)
        keep_one = rollout.is_scored and not self._has_computed_rows
        with temporarily(trainer, _metrics={"train": metrics}):
            inputs = trainer._collate_and_score(samples, self._planner, keep_one=keep_one)
        for name, values in metrics.items():
            self._metrics[name] += values * len(inputs)
        self._has_computed_rows |= any(backend.gather([any(sample.needs_pass for sample in samples)]))
        self._count_tokens(inputs)
        self.inputs += inputs
        self._first_places += places[:: trainer.args.per_device_train_batch_size]
        trainer._rewards_per_func = scores
        if rollout.is_scored:
            return self._conclude()
        # Advantages need only their own group. Their metrics are logged for the whole rollout, at its end.
        unlogged = {"_metrics": {"train": defaultdict(list)}, "_logs": {"advantages": [], "rewards": defaultdict(list)}}
        with temporarily(trainer, **unlogged):
            trainer._postprocess_batch(samples, inputs)

    def _count_tokens(self, inputs: list[Inputs]) -> None:
        """Add a part's tokens to the rollout's, and give its micro-batches the estimate from the first part."""
        tokens = inputs[0]["grpo_batch"].num_items_in_batch
        self._tokens += tokens.item()
        if not self._assumed_tokens:
            self._assumed_tokens = self._tokens * self._trainer.args.steps_per_generation / len(inputs)
        for one in inputs:
            one["grpo_batch"].num_items_in_batch = torch.full_like(tokens, self._assumed_tokens)

    def _conclude(self) -> None:
        """Check and log the whole rollout, in the data set's order, as a step without overlap does."""
        trainer, by_place = self._trainer, dict(zip(self._first_places, self.inputs, strict=True))
        extremes = {"completions/min_length": min, "completions/max_length": max}
        self._backend.log({name: extremes.get(name, statistics.fmean)(own) for name, own in self._metrics.items()})
        trainer._check_and_report(self._rollout.samples, [by_place[place] for place in sorted(by_place)])
