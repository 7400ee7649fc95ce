"""Shares a prompt among consecutive micro-batches, in passes without gradients and in training."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeVar

import torch

from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.prefix_cache import PrefixCache

T = TypeVar("T")
Mode = Literal["once", "sharded", "pipeline"]


class Sharing:
    """Manages the prefix KV caches: one prompt for each model's passes without gradients, and one for training.

    A group's last micro-batch holds the prompt, and its backward pass takes the others' gradients through it. The
    others need its keys and values first, and the mode says where they come from:

    - once: the last one's forward pass runs early, and its graph is kept until its turn.
    - sharded: it runs early without gradients, and again in its turn. ZeRO-3 and FSDP cannot keep a graph meanwhile.
    - pipeline: the first one holds the prompt too, since a pipeline's schedule fixes the order of the passes.
    """

    def __init__(self, mode: Mode = "once") -> None:
        self._mode = mode
        self._scored: dict[Hashable, PrefixCache] = {}
        self._trained: PrefixCache | None = None
        self._early: Any = None

    def without_gradients(self, plan: PassPlan, model: Hashable = None) -> PassPlan:
        """Return the plan to run in the place of `plan`, in a pass without gradients of the `model` so named."""
        if (cache := self._scored.get(model)) and cache.key == plan.prompt:
            return plan.reading(cache)
        self._scored.pop(model, None)
        return plan if plan.prompt is None else plan.writing(self._scored.setdefault(model, PrefixCache(plan.prompt)))

    def clear(self) -> None:
        """Drop the prompts of the passes without gradients. Call it before other weights run."""
        self._scored = {}

    def runs_early(self, plan: PassPlan | None, later: Sequence[PassPlan | None]) -> bool:
        """Return whether `in_training` will begin a group, and so run its last micro-batch's pass early."""
        return self._trained is None and bool(sharers(plan, later))

    def in_training(
        self,
        plan: PassPlan,
        later: Sequence[PassPlan | None],
        run: Callable[[PassPlan, int], T],
        resume: Callable[[T], T] = lambda result: result,
    ) -> T:
        """Return the result of a training pass for `plan`. `later` are the plans that follow before the update.

        `run(plan, ahead)` makes a forward pass for the micro-batch that comes `ahead` places after this one. `resume`
        gets the result of an early pass when its turn comes.
        """
        ids, following = plan.inputs["input_ids"], sharers(plan, later)
        if following and self._trained is None:
            cache = self._trained = PrefixCache(plan.prompt, trained=True)
            if self._mode == "pipeline":
                return run(plan.writing(cache), 0)
            if self._mode == "once":
                self._early = run(following[-1].writing(cache), len(following))
            else:
                with torch.no_grad(), cache.same_dropout(ids):
                    run(following[-1].writing(cache), len(following))
        if self._trained is None:
            return run(plan, 0)
        if following:
            return run(plan.reading(self._trained), 0)
        cache, early, self._trained, self._early = self._trained, self._early, None, None
        if self._mode == "pipeline":  # the others may yet be recomputed, and read the cache again
            return run(plan.writing(cache), 0)
        cache.release()
        if self._mode == "once":
            return resume(early)
        with cache.same_dropout(ids):
            return run(plan.writing(cache), 0)


def sharers(plan: PassPlan | None, later: Sequence[PassPlan | None]) -> list[PassPlan]:
    """Return the plans that follow `plan` without a break, and have its prompt."""
    if plan is None or plan.prompt is None:
        return []
    return list(filter(None, itertools.takewhile(lambda other: other and other.prompt == plan.prompt, later)))
