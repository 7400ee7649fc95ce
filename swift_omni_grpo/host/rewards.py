"""Publishes the registry's rewards in ms-swift's own."""

from typing import Any

from swift_omni_grpo.rewards import Reward, subscribe
from swift_omni_grpo.utils.host import patch, seam


@patch
def rewards() -> None:
    """Mends nothing: makes `@reward` functions nameable in --reward_funcs."""
    orms, base = seam("swift.rewards:orms"), seam("swift.rewards:ORM")

    def publish(reward: Reward) -> None:
        def call(self: Any, completions: list[str], **columns: Any) -> list[float | None]:
            return reward.score(completions, columns)

        async def call_async(self: Any, completions: list[str], **columns: Any) -> list[float | None]:
            return await reward.score_async(completions, columns)

        members = {"__call__": call_async if reward.is_async else call, "omni_reward": reward}
        orms[reward.name] = type(reward.name, (base,), members)  # ms-swift names a reward's metrics after its class

    subscribe(publish)
