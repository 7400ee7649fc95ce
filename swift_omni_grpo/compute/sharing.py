"""Shares a prompt among consecutive micro-batches, in passes without gradients and in training."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.prefix_cache import PrefixCache


class Sharing:
    """Manages the prefix KV caches: at most one prompt each for the old-policy, reference and training passes."""

    def __init__(self, layers: Sequence[torch.nn.Module] = ()) -> None:
        """Take the decoder `layers` whose repeated forward calls may be skipped.

        Pass none for a sharded model, whose layer calls are collectives.
        """
        self._layers = layers
        self._scored: dict[Hashable, PrefixCache] = {}
        self._trained: PrefixCache | None = None

    def without_gradients(self, plan: PassPlan, weights: Hashable) -> PassPlan:
        """Return the plan to run in the place of `plan`, in a pass without gradients.

        `weights` is a key that tells the old policy's pass from the reference's.
        """
        cache = self._scored.pop(weights, None)
        if plan.prompt is None:
            return plan
        if cache and cache.key == plan.prompt:
            self._scored[weights] = cache
            return plan.reading(cache)
        self._scored[weights] = PrefixCache(plan.prompt)
        return plan.keeping(self._scored[weights])

    def end_rollout(self) -> None:
        self._scored.clear()

    def opens(self, plan: PassPlan | None, later: Sequence[PassPlan | None]) -> bool:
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
                self._trained = PrefixCache(plan.prompt, trained=True)
                with torch.no_grad(), self._trained.same_dropout(ids), self._trained.recording(self._layers, ids):
                    run(sharers[-1].keeping(self._trained))
            yield plan.reading(self._trained)
        elif cache := self._trained:
            self._trained = None
            with cache.same_dropout(ids), cache.replaying():
                yield plan.keeping(cache)
        else:
            yield plan


def _same_prompt(plan: PassPlan | None, later: Sequence[PassPlan | None]) -> list[PassPlan]:
    if plan is None or plan.prompt is None:
        return []
    return list(filter(None, itertools.takewhile(lambda other: other and other.prompt == plan.prompt, later)))
