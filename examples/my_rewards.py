"""A reward of your own: list this file in --external_plugins, and `concise` in --reward_funcs."""

from swift_omni_grpo import reward


@reward
def concise(completion: str) -> float:
    return float(len(completion) <= 400)
