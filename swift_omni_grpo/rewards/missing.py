"""Keeps a missing score from counting as 0, which is what ms-swift's sum of rewards makes of it."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch


def fill_within_groups(scores: torch.Tensor, groups: Sequence[Hashable]) -> torch.Tensor:
    """Return `scores`, (completions, rewards), with each NaN replaced by its group's mean for that reward.

    The mean neither rewards nor punishes. Where a whole group has no score from a reward, the NaNs stay: that reward
    then adds the same to each member.
    """
    members: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, group in enumerate(groups):
        members[group].append(index)
    filled = scores.to("cpu", torch.float64, copy=True)  # in which the mean of equal scores is that score
    for indices in members.values():
        block = filled[indices]
        filled[indices] = torch.where(block.isnan(), block.nanmean(0), block)
    return filled.to(scores)
