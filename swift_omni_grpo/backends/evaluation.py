"""Makes an evaluation during training count each validation row once.

ms-swift drops the rows that do not fill a batch, and averages the batches' means.
"""

import math
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from swift.rl_core.advantage import compute_reward_metrics


def as_table(rows: Dataset | IterableDataset | None) -> Any:
    """Return the validation rows with a length. A streamed set is read whole, once."""
    return Dataset.from_list(list(rows)) if isinstance(rows, IterableDataset) else rows


def batches_of(rows: int, size: int, unit: int) -> list[list[int]]:
    """Return all row numbers in batches of `size`.

    The first rows are repeated to pad the total to a multiple of `unit`.
    """
    numbers = [number % rows for number in range(math.ceil(rows / unit) * unit)]
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


class EvaluationScores:
    """Collects an evaluation's rewards, without those of the rows that only fill its last batch."""

    def __init__(self, rows: int, group: int) -> None:
        self._completions, self._group = rows * group, group
        self._scores: list[torch.Tensor] = []

    def add(self, scores: torch.Tensor) -> None:
        """Add one batch's rewards, gathered from all ranks, of shape (completions, reward functions)."""
        self._scores.append(scores)

    def take_metrics(self, names: list[str], weights: torch.Tensor, scale_rewards: str) -> dict[str, float]:
        """Return ms-swift's reward metrics over all rows together, and start afresh for the next evaluation."""
        if not self._scores:
            return {}
        scores, self._scores = torch.cat(self._scores)[: self._completions], []
        found = compute_reward_metrics((scores * weights).nansum(1), scores, names, self._group, scale_rewards)
        return {
            "reward": found.reward_mean,
            "reward_std": found.reward_std,
            "frac_reward_zero_std": found.frac_reward_zero_std,
            **{f"rewards/{name}/mean": value for name, value in found.per_func_mean.items()},
            **{f"rewards/{name}/std": value for name, value in found.per_func_std.items()},
        }
