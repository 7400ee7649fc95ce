"""Measures the train-inference mismatch, the gap between the trainer's log-probs and vLLM's, and alarms on it."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import torch

from swift_omni_grpo.errors import ParityError

FP32_LIMIT = 2e-3
LOOSE_LIMIT = 0.1
_ROUNDING = 0.15  # the most that bf16 adds to a gap for each unit of 1 - p. A released model has 0.06 to 0.12
_OVER_FLOOR = 1.75  # the limit, in a large rollout
_CHANCE = 3.0  # what a few tokens' gaps may add to that, in their own size
_LEAST_RATIO = 0.25  # of a healthy gap to a perturbed forward pass's distance. Miniatures have 0.3 to 0.9
_FAR = 10  # times the limit
_FLOOR_ROLLOUTS = 3
_BETWEEN_PERTURBED = 25  # rollouts


@dataclass(frozen=True)
class Gaps:
    """Statistics of the per-token log-prob gaps. They are sums over tokens, so that micro-batches and ranks add up."""

    count: int = 0
    total: float = 0
    worst: tuple[float, str] = (-1.0, "")  # and where it is
    uncertainty: float = 0  # of 1 - p: an error in the logits reaches a log-prob in that proportion
    uncertainty_squares: float = 0
    perturbed_count: int = 0  # the same between two of the trainer's own passes, which round differently
    perturbed_total: float = 0
    trained: int = 0
    unchecked: int = 0

    @classmethod
    def between(cls, ours: torch.Tensor, theirs: torch.Tensor, name: Callable[[int], str]) -> "Gaps":
        """Compare the trainer's log-probs with vLLM's, both (tokens,). `name` describes the token at an index."""
        gaps, uncertainty = (ours - theirs).abs(), -torch.minimum(ours, theirs).expm1()
        worst, index = gaps.nan_to_num(math.inf, math.inf).max(0)
        # Tokens with the very same log-prob, as in a policy that repeats itself, are one observation.
        alike = torch.bincount(theirs.unique(return_inverse=True)[1], uncertainty)
        where = worst.item(), name(int(index))
        return cls(len(gaps), gaps.sum().item(), where, uncertainty.sum().item(), alike.square().sum().item())

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def relative_error(self) -> float:
        """Return the mean gap's relative uncertainty: about one over the root of the number of tokens that carry it.

        It grows faster than that where only one or two do, since the noise of a single token has a long tail.
        """
        inverse_root = min(math.sqrt(self.uncertainty_squares + 1) / (self.uncertainty + 1), 0.8)
        return inverse_root / (1 - inverse_root)

    @property
    def ceiling(self) -> float:
        """Return the largest mean gap that half precision explains, whatever the run's own noise."""
        return max(LOOSE_LIMIT, _ROUNDING * (1 + _CHANCE * self.relative_error) * self.uncertainty / self.count)

    def __add__(self, other: "Gaps") -> "Gaps":
        sums = {name: value + vars(other)[name] for name, value in vars(self).items() if name != "worst"}
        return Gaps(**sums, worst=max(self.worst, other.worst))


class NoiseFloor:
    """Estimates the gap that rounding explains, from a run's first rollouts, whose weights are known to be equal.

    Noise changes with the policy and the data, at times fivefold. So a gap over the floor is tested with a perturbed
    forward pass, whose distance from the usual pass follows the noise but not a fault in vLLM.
    """

    def __init__(self) -> None:
        self._first: list[Gaps] = []
        self._confirmed: deque[Gaps] = deque(maxlen=_FLOOR_ROLLOUTS)
        self._until_perturbed = 0

    @property
    def wants_perturbed(self) -> bool:
        return self._until_perturbed <= 0

    def limit_for(self, gaps: Gaps) -> float:
        """Return the largest mean gap that noise explains for this rollout."""
        if not self._first:
            return gaps.ceiling
        floor, known = self._expected(gaps)
        chance = _CHANCE * math.hypot(gaps.relative_error, known.relative_error)
        # With few tokens, the perturbed pass too may give the very same log-probs, which says nothing of chance.
        at_first = _by_uncertainty(sum(self._first, Gaps()), gaps)
        return min(max(floor * _OVER_FLOOR + max(floor, at_first) * chance, 1e-5), gaps.ceiling)

    def _expected(self, gaps: Gaps) -> tuple[float, Gaps]:
        """Return the mean gap to expect, and the summed rollouts on which that estimate rests."""
        known = sum(self._first if gaps.perturbed_total else self._confirmed, Gaps())
        if gaps.perturbed_total:
            # Both sides may agree to the bit at first, as they can before an unmerged adapter has moved from zero.
            ratio = max(known.mean / (known.perturbed_total / known.perturbed_count), _LEAST_RATIO)
            return ratio * gaps.perturbed_total / gaps.perturbed_count, known
        return _by_uncertainty(known, gaps), known

    def passed(self, gaps: Gaps) -> None:
        """Update the floor with a rollout that was within the limit, and schedule the next perturbed forward pass."""
        has_fallen = self._first and gaps.mean < self._expected(gaps)[0] / 3  # the floor would hide a fault
        self._until_perturbed = 0 if has_fallen else self._until_perturbed - 1
        if gaps.perturbed_total:
            self._first = [*self._first, gaps][:_FLOOR_ROLLOUTS]
            self._confirmed.append(gaps)
        if gaps.perturbed_count:
            self._until_perturbed = 0 if 0 < len(self._first) < _FLOOR_ROLLOUTS else _BETWEEN_PERTURBED

    def exceeded(self) -> None:
        """Ask for a perturbed forward pass in the next rollout, because this one was over the limit."""
        self._until_perturbed = 0


def _by_uncertainty(known: Gaps, gaps: Gaps) -> float:
    """Return the mean that `gaps` would have with the `known` noise for each unit of 1 - p."""
    return known.total * (gaps.uncertainty + 1) / (known.uncertainty + 1) / gaps.count


class MismatchAlarm:
    """Warns, and then stops the run, when the train-inference mismatch is over its limit."""

    def __init__(self, in_fp32: bool, limit: float | None, patience: int) -> None:
        """Use the user's `limit` if there is one, else a fixed limit in fp32, else the run's own noise floor."""
        self._fixed, self._patience = limit or FP32_LIMIT, patience
        self.floor = None if in_fp32 or limit else NoiseFloor()
        self._in_a_row = 0

    @property
    def wants_full_sync(self) -> bool:
        """Return whether a gap is now known not to be noise. A full sync fixes weights that a partial one missed."""
        return bool(self.floor) and self._in_a_row == 2

    def limit_for(self, gaps: Gaps) -> float:
        return self.floor.limit_for(gaps) if self.floor else self._fixed

    def highest(self, gaps: Gaps) -> float:
        """Return the limit that holds whatever the run's own noise, as in an evaluation, which has other rows."""
        return gaps.ceiling if self.floor else self._fixed

    def observe(self, gaps: Gaps) -> str | None:
        """Return a warning if a training rollout's gap is over the limit.

        Raises once that has happened `patience` times in a row, and at once if the rollout is far off-policy.
        """
        limit, highest, floor = self.limit_for(gaps), self.highest(gaps), self.floor
        if gaps.mean <= limit:  # false for NaN
            self._in_a_row = 0
            if floor:
                floor.passed(gaps)
            return None
        self._in_a_row += 1
        if floor:
            floor.exceeded()
        if gaps.mean <= highest and not gaps.perturbed_count:
            return None
        message = self._message(gaps, limit)
        far = max(2 * highest, min(_FAR * highest, 2 * LOOSE_LIMIT))
        if self._patience and gaps.mean > far * (1 + gaps.relative_error if floor else 1):
            raise ParityError(f"{message} That is too far off-policy to train on, so no update was made from it.")
        # A floor is an estimate, so a gap that is just over it ends no run.
        is_near = gaps.mean <= min(2 * limit, highest)
        if self._patience and self._in_a_row >= self._patience and not is_near:
            raise ParityError(f"{message} It has been so for {self._in_a_row} rollouts (OMNI_GRPO_DRIFT_PATIENCE).")
        return message

    def observe_evaluation(self, gaps: Gaps) -> str | None:
        """Return a warning if an evaluation's gap is over the highest limit. The count of rollouts stays as it is."""
        return None if gaps.mean <= self.highest(gaps) else self._message(gaps, self.highest(gaps))

    def _message(self, gaps: Gaps, limit: float) -> str:
        origin = " that follows from this run's own noise" if limit < self.highest(gaps) else ""
        return (
            f"The rollout does not match the policy: log-probs differ by {gaps.mean:.3g} a token, against a limit of "
            f"{limit:.3g}{origin}; most in {gaps.worst[1]}. Check that both sides have the same model, dtype and media "
            "files. If the gap is expected, set a higher OMNI_GRPO_DRIFT_LIMIT."
        )
