"""Rewards of every temper, for `omni-grpo eval`."""

import asyncio

from swift_omni_grpo import reward


@reward
async def eval_later(completion, solution):
    await asyncio.sleep(0)
    return {"A": 1.0, "B": None, "C": float("inf")}[solution]


@reward
def eval_touchy(completion, solution):
    return 1 / (solution != "B")


@reward
def eval_needy(completion, transcript):
    return 0
