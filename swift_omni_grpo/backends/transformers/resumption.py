"""Puts a resumed run at the row where it stopped. transformers skips as many batches, but of another order."""

import math
from typing import Any

from swift.rlhf_trainers import GRPOConfig, GRPOTrainer
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerState


class ResumeCallback(TrainerCallback):
    """A callback that restores the sampler's epoch and the position within a rollout when a run resumes."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer
        self.sampler: Any = None  # a stream has none

    def on_train_begin(
        self, args: GRPOConfig, state: TrainerState, *_: object, train_dataloader: DataLoader, **__: object
    ) -> None:
        if args.ignore_data_skip or not state.global_step:
            return
        accumulated = args.gradient_accumulation_steps
        epochs, steps = 0, state.global_step  # a stream is read as one epoch
        if self.sampler is not None:
            epochs, steps = divmod(steps, math.ceil(len(train_dataloader) / accumulated))
        for _epoch in range(epochs):  # each draws its order from one generator, which starts afresh
            next(iter(self.sampler))
        # A rollout that serves several steps is made again, and only its remaining micro-batches are used.
        self._trainer._step = steps * accumulated
