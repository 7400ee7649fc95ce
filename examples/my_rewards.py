"""Rewards of your own: list this file in --external_plugins, and their names in --reward_funcs."""

from swift_omni_grpo import reward
from swift_omni_grpo.rewards import omni_choice, omni_format


@reward
def concise(completion: str) -> float:
    return float(len(completion) <= 400)


@reward
def strict_choice(completion: str, solution: str) -> float:
    """Built-in rewards are plain functions. Here a right answer counts only in the right format."""
    return omni_choice(completion, solution) * omni_format(completion)
