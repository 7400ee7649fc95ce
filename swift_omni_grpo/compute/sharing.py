"""Shares a prompt among consecutive micro-batches, in passes without gradients and in training."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch

from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.prefix_cache import PrefixCache


class Sharing:
    """Manages the prefix KV caches: at most one prompt for passes without gradients, and one for training passes."""

    def __init__(self, *, skips_layers: bool = False) -> None:
        """With `skips_layers`, a decoder layer's repeated forward call may be skipped.

        Leave it off for a sharded model, whose layer calls are collectives.
        """
        self._skips_layers = skips_layers
        self._scored: PrefixCache | None = None
        self._trained: PrefixCache | None = None

    def without_gradients(self, plan: PassPlan) -> PassPlan:
        """Return the plan to run in the place of `plan`, in a pass without gradients."""
        if self._scored and self._scored.key == plan.prompt:
            return plan.reading(self._scored)
        self._scored = None if plan.prompt is None else PrefixCache(plan.prompt)
        return plan.writing(self._scored) if self._scored else plan

    def clear(self) -> None:
        """Drop the prompt of the passes without gradients. Call it before other weights run."""
        self._scored = None

    def fills_cache(self, plan: PassPlan | None, later: Sequence[PassPlan | None]) -> bool:
        """Return whether `in_training` will run an extra forward pass to fill the cache."""
        return self._trained is None and bool(_same_prompt(plan, later))

    @contextlib.contextmanager
    def in_training(
        self, plan: PassPlan, later: Sequence[PassPlan | None], run: Callable[[PassPlan], object]
    ) -> Iterator[PassPlan]:
        """Yield the plan to run within the context in the place of `plan`, in a training pass.

        `later` are the plans that follow before the weights change, and `run` makes a forward pass.
        """
        ids, sharers = plan.inputs["input_ids"], _same_prompt(plan, later)
        if sharers:
            if self._trained is None:
                self._trained = PrefixCache(plan.prompt, trained=True, records_outputs=self._skips_layers)
                with torch.no_grad(), self._trained.same_dropout(ids):
                    run(sharers[-1].writing(self._trained))
            yield plan.reading(self._trained)
        elif cache := self._trained:
            self._trained = None
            cache.begin_last_pass()
            with cache.same_dropout(ids):
                yield plan.writing(cache)
        else:
            yield plan


def _same_prompt(plan: PassPlan | None, later: Sequence[PassPlan | None]) -> list[PassPlan]:
    if plan is None or plan.prompt is None:
        return []
    return list(filter(None, itertools.takewhile(lambda other: other and other.prompt == plan.prompt, later)))
