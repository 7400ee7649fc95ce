"""Describes one micro-batch's forward pass (`PassPlan`), and runs it to get log-probs (`Runner`)."""

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from swift_omni_grpo.compute.attention import no_mask, packed_as
from swift_omni_grpo.compute.blocks import Block
from swift_omni_grpo.compute.clips import Media
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.prefix_cache import PrefixCache
from swift_omni_grpo.compute.routing import Routers
from swift_omni_grpo.compute.towers import Towers
from swift_omni_grpo.models import ModelSpec

UNSCORED = -100


@dataclass(frozen=True)
class PassPlan:
    """The inputs of one forward pass, and which of their tokens predict which targets."""

    inputs: dict[str, Any]
    predictors: torch.Tensor  # for each scored token, in the order of the samples: the input token before it
    targets: torch.Tensor
    blocks: Sequence[Block] = ()  # of a packed row
    media: Sequence[Media] | None = None  # what the inputs' empty tensors stand for
    prompt: Hashable | None = None  # names its one prompt, if other micro-batches may share that
    routed_experts: torch.Tensor | None = None  # the experts that vLLM chose, as (rows, tokens, layers, top k)

    @classmethod
    def of_rows(cls, inputs: dict[str, Any], labels: torch.Tensor, media: Sequence[Media] | None = None) -> "PassPlan":
        """Return a plan in ms-swift's own layout, padded or padding-free. `labels` is (rows, tokens)."""
        places = (labels.flatten() != UNSCORED).nonzero()[:, 0]
        return cls(inputs, places - 1, inputs["input_ids"].flatten()[places], media=media)

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].numel()

    def writing(self, cache: PrefixCache) -> "PassPlan":
        """Return this plan with a prefix KV cache attached to the prompt that it computes."""
        return replace(self, blocks=[replace(self.blocks[0], cache=cache)])

    def reading(self, cache: PrefixCache) -> "PassPlan":
        """Return a plan for the completions alone, which reads the prompt from the prefix KV cache."""
        (block,) = self.blocks
        inputs = {name: self.inputs[name][..., block.prompt :] for name in ("input_ids", "position_ids")}
        blocks = [replace(block, prompt=0, cache=cache)]
        routed_experts = None if self.routed_experts is None else self.routed_experts[:, block.prompt :]
        predictors, media = self.predictors - block.prompt, self.media and ()
        return PassPlan(inputs, predictors, self.targets, blocks, media, routed_experts=routed_experts)


class Scores(NamedTuple):
    """The result of a forward pass. `logps` and `entropies` are (targets,), and `probe` is (probed, vocabulary)."""

    logps: torch.Tensor
    entropies: torch.Tensor | None
    probe: torch.Tensor | None  # whole logits, for the probed ones


@dataclass(frozen=True)
class Runner:
    """Runs plans through one model. `core` is that model without DDP's or DeepSpeed's wrapper."""

    core: Any
    spec: ModelSpec
    head: Head
    towers: Towers | None = None
    routers: Routers | None = None

    def score(
        self, model: torch.nn.Module, plan: PassPlan, entropy: bool = False, probed: torch.Tensor | None = None
    ) -> Scores:
        """Run `plan` through `model`, which may be wrapped, and return the scores of its targets."""
        with contextlib.ExitStack() as stack:
            if self.towers and plan.media is not None:
                stack.enter_context(self.towers.reading(plan.media, plan.inputs["input_ids"]))
            if plan.blocks:
                stack.enter_context(packed_as(plan.blocks, self.spec.language_model(self.core)))
            if self.routers and plan.routed_experts is not None:
                stack.enter_context(self.routers.following(plan.routed_experts))
            scoring = self.head.scoring(self.spec.head(self.core), plan.predictors, plan.targets, entropy, probed)
            probes = stack.enter_context(scoring)
            # Some multimodal models build the masks before they call their language model.
            unmasked = no_mask(plan.blocks) if plan.blocks and not self.spec.packs_media else {}
            values = model(**plan.inputs | unmasked, use_cache=False).logits
        return Scores(values[0], values[1].detach() if entropy else None, probes[0] if probes else None)
