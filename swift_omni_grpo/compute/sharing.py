"""Shares a prompt among consecutive micro-batches, in passes without gradients and in training."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.prefix_cache import PrefixCache


class Sharing:
    """Holds at most one prompt for each pass."""

    def __init__(self, layers: Sequence[torch.nn.Module] = ()) -> None:
        """The decoder `layers`, if their calls may be left out. Sharded ones' calls are collectives."""
        self._layers = layers
        self._scored: dict[Hashable, PrefixCache] = {}
        self._trained: PrefixCache | None = None

    def without_gradients(self, plan: PassPlan, weights: Hashable) -> PassPlan:
        """What to run for `plan`. `weights` tells the old policy's pass from the reference's."""
        kept = self._scored.pop(weights, None)
        if plan.prompt is None:
            return plan
        if kept and kept.key == plan.prompt:
            self._scored[weights] = kept
            return plan.reading(kept)
        self._scored[weights] = PrefixCache(plan.prompt)
        return plan.keeping(self._scored[weights])

    def end_rollout(self) -> None:
        self._scored.clear()

    def opens(self, plan: PassPlan | None, later: Sequence[PassPlan | None]) -> bool:
        """Whether `in_training` will make a pass of its own."""
        return self._trained is None and bool(_same_prompt(plan, later))

    @contextlib.contextmanager
    def in_training(
        self, plan: PassPlan, later: Sequence[PassPlan | None], run: Callable[[PassPlan], object]
    ) -> Iterator[PassPlan]:
        """What to run within it for `plan`. The `later` ones follow before the weights change; `run` makes a pass."""
        ids, sharers = plan.inputs["input_ids"], _same_prompt(plan, later)
        if sharers:
            if self._trained is None:
                self._trained = PrefixCache(plan.prompt, trained=True)
                with torch.no_grad(), self._trained.same_dropout(ids), self._trained.recording(self._layers, ids):
                    run(sharers[-1].keeping(self._trained))
            yield plan.reading(self._trained)
        elif kept := self._trained:
            self._trained = None
            with kept.same_dropout(ids), kept.replaying():
                yield plan.keeping(kept)
        else:
            yield plan


def _same_prompt(plan: PassPlan | None, later: Sequence[PassPlan | None]) -> list[PassPlan]:
    if plan is None or plan.prompt is None:
        return []
    return list(filter(None, itertools.takewhile(lambda other: other and other.prompt == plan.prompt, later)))
