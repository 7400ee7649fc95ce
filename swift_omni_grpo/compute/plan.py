"""Describes one micro-batch's forward pass."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from swift_omni_grpo.compute.blocks import Block
from swift_omni_grpo.compute.clips import Media
from swift_omni_grpo.compute.prefix_cache import PrefixCache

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
    later_inputs: dict[str, Any] = field(default_factory=dict)  # with `prompt`: the media of the completions alone
    padding: int = 0  # tokens that ms-swift's own layout would end in, where a router loss counts those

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
        predictors, media = self.predictors - block.prompt, self.media and self.media[1:]
        plan = PassPlan(inputs | self.later_inputs, predictors, self.targets, blocks, media)
        return replace(plan, routed_experts=routed_experts, padding=self.padding)
