"""Warns when the rollouts carry nothing to learn from."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.records import OmniSample

ENTROPY = "omni/entropy"
FLAT_ROLLOUTS = 20
COLLAPSE_ROLLOUTS = 10
CUT_OFF_ROLLOUTS = 5
UNREAD_ROLLOUTS = 5


class _MovingAverage:
    """The mean of a share over the last `rollouts`. It warns once, and again only after it fell below `clears`."""

    def __init__(self, rollouts: int, clears: float) -> None:
        self._shares: deque[float] = deque(maxlen=rollouts)
        self._clears, self._warned = clears, False

    def add(self, share: float, is_bad: Callable[[float], bool]) -> float | None:
        """Add one rollout's `share`, and return the mean if it `is_bad` and a warning is due."""
        self._shares.append(share)
        mean = sum(self._shares) / len(self._shares)
        is_due = len(self._shares) == self._shares.maxlen and is_bad(mean) and not self._warned
        self._warned = is_due or (self._warned and mean >= self._clears)
        return mean if is_due else None


class SignalWatch:
    """Watches the learning signal for equal rewards, collapse and truncated completions.

    Each method takes one rollout's figures. It returns a warning when a problem begins, and again if the problem
    returns after it has cleared.
    """

    def __init__(self, max_completion_length: int) -> None:
        self._length = max_completion_length
        self._flat = 0
        self._cut_off = _MovingAverage(CUT_OFF_ROLLOUTS, clears=0.25)
        self._cut_but_paid: deque[float] = deque(maxlen=CUT_OFF_ROLLOUTS)
        self._zero_variance = _MovingAverage(COLLAPSE_ROLLOUTS, clears=0.7)
        self._most_entropy = 0.0

    def flat_groups(self, share: float, mean_reward: float) -> str | None:
        """Return a warning once the `share` of zero-variance groups has been 1 for `FLAT_ROLLOUTS` rollouts."""
        self._flat = self._flat + 1 if share == 1 else 0
        if self._flat != FLAT_ROLLOUTS:
            return None
        return (
            f"For {FLAT_ROLLOUTS} rollouts, all completions of every group have had the same reward (now "
            f"{mean_reward:.3g} on average), so the rewards teach nothing. Read some completions (--log_completions "
            "true): the task may be solved or too hard, or the reward may not find the answer."
        )

    def collapse(self, zero_variance: float, entropy: float | None) -> str | None:
        """Return a warning if `zero_variance`, the share of groups whose rewards are equal, has stayed high."""
        self._most_entropy = max(self._most_entropy, entropy or 0)
        if not (mean := self._zero_variance.add(zero_variance, lambda mean: mean >= 0.85)):
            return None
        fall = "" if entropy is None else f" Entropy is {entropy:.2g} a token, from at most {self._most_entropy:.2g}."
        return (
            f"In the last {COLLAPSE_ROLLOUTS} rollouts, {mean:.0%} of the groups had equal rewards, and such a group "
            f"teaches nothing.{fall} Unless the task is solved, the policy has collapsed, or the rows are too easy or "
            "too hard. Go back to an earlier checkpoint with a lower learning rate, a higher --temperature, --beta or "
            "--epsilon_high; set --dynamic_sample true; or keep the rows that teach, with `omni-grpo filter`."
        )

    def cut_off(self, cut: Sequence[bool], scores: Sequence[Sequence[float]]) -> str | None:
        """Return a warning if most recent completions were truncated and hardly any of those earned a reward.

        For each completion, `cut` says whether it reached the length limit, and `scores` has its rewards.
        """
        paid = [is_cut and any(score > 0 for score in own) for is_cut, own in zip(cut, scores, strict=True)]
        self._cut_but_paid.append(sum(paid) / len(cut))
        mean_paid = sum(self._cut_but_paid) / CUT_OFF_ROLLOUTS
        mean = self._cut_off.add(sum(cut) / len(cut), lambda mean: mean > 0.5 and mean_paid < mean / 10)
        if not mean or self._length == 1:  # one token is an answer by design
            return None
        return (
            f"In the last {CUT_OFF_ROLLOUTS} rollouts, {mean:.0%} of the completions were cut off, so the rewards may "
            f"never see their answers. Raise --max_completion_length (now {self._length}), or ask for shorter answers."
        )


class AnswerWatch:
    """Warns when a reward finds no answer in many completions, and again if that returns after it has cleared."""

    def __init__(self) -> None:
        self._shares: dict[str, _MovingAverage] = defaultdict(lambda: _MovingAverage(UNREAD_ROLLOUTS, clears=0.15))

    def knows(self, reward: str) -> bool:
        return reward in self._shares

    def unread(self, reward: str, share: float, examples: list[str]) -> str | None:
        """Take the `share` of a rollout's completions in which `reward` found no answer, and return any warning."""
        if not (mean := self._shares[reward].add(share, lambda mean: mean > 0.3 and bool(examples))):
            return None
        return (
            f"In the last {UNREAD_ROLLOUTS} rollouts, {reward} found no answer in {mean:.0%} of the completions, such "
            f"as one that ends {examples[0]!r}. A hedged, ambiguous or cut-off answer earns 0. Ask in the prompt for "
            "one answer in <answer></answer>."
        )


def watch_rewards(
    backend: Backend, signal: SignalWatch, logged: Mapping[str, list[float]], samples: list[OmniSample]
) -> None:
    """Log the entropy of a training rollout, and warn of zero-variance groups.

    All ranks must call it. `logged` holds ms-swift's metrics.
    """
    # The mean surprise of sampled tokens estimates the entropy, and costs no pass.
    logps = [logp for sample in samples for turn in sample.vllm_turns for logp in turn.logps if logp is not None]
    totals, counts = zip(*backend.gather([(sum(logps), len(logps))]), strict=True)
    entropy = -sum(totals) / sum(counts) if sum(counts) else None
    if entropy is not None:
        backend.log({ENTROPY: entropy})
    zero_variance = logged["frac_reward_zero_std"][-1]
    backend.warn("flat_rewards", signal.flat_groups(zero_variance, logged["reward"][-1]))
    backend.warn("collapse", signal.collapse(zero_variance, entropy))
