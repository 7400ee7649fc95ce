"""The reward registry, and the rewards that ship with it."""

from swift_omni_grpo.rewards.choice import omni_choice
from swift_omni_grpo.rewards.registry import Reward, reward, subscribe

__all__ = ["Reward", "omni_choice", "reward", "subscribe"]
