"""Applies vLLM's repetition penalty, top-k, top-p and min-p to the trainer's logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Sampler:
    """The settings with which vLLM transforms logits before it samples.

    vLLM's log-probs include all of them, and the trainer's only the temperature.
    """

    temperature: float = 1.0
    repetition_penalty: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def reshapes(self) -> bool:
        """Return whether any setting besides the temperature changes the distribution."""
        return self.repetition_penalty != 1 or self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def log_probs(self, logits: torch.Tensor, sequences: Sequence[Sequence[int]]) -> torch.Tensor:
        """Return the log-prob that vLLM would report for the last token of each sequence, as (sequences,).

        `logits` is (sequences, vocabulary), and holds the predictions of those tokens.
        """
        tokens = torch.tensor([sequence[-1:] for sequence in sequences], device=logits.device)
        scores, penalty = logits.float().clone(), self.repetition_penalty
        if penalty != 1:
            for row, sequence in zip(scores, sequences, strict=True):
                seen = torch.tensor(sorted(set(sequence[:-1])), dtype=torch.long, device=scores.device)
                row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        scores /= self.temperature
        kept = scores
        if self.min_p > 0:
            kept = MinPLogitsWarper(self.min_p)(None, kept)
        if self.top_k > 0:
            kept = TopKLogitsWarper(self.top_k)(None, kept)
        if self.top_p < 1:
            kept = TopPLogitsWarper(self.top_p)(None, kept)
        # Rounding can push a token that vLLM did sample just outside our cut.
        chosen = scores.gather(1, tokens)
        return chosen[:, 0] - kept.scatter(1, tokens, chosen).logsumexp(1)
