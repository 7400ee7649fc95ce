"""The reward registry, and the rewards that ship with it."""

from swift_omni_grpo.rewards.choice import omni_choice
from swift_omni_grpo.rewards.registry import Reward, lookup, names, reward, subscribe

__all__ = ["Reward", "lookup", "names", "omni_choice", "reward", "subscribe"]
