"""Aligns the routed experts that vLLM reported with a micro-batch's tokens."""

from collections.abc import Hashable, Sequence

import torch
from swift.infer_engine.protocol import deserialize_ndarray

from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import UNSCORED
from swift_omni_grpo.compute.routing import UNROUTED
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.records import OmniSample


class RoutedExperts:
    """Lays out one rollout's routed experts, and counts the tokens that cannot be given vLLM's."""

    def __init__(self, layers: Sequence[int]) -> None:
        """Take the indices of the decoder layers that have experts."""
        self._layers = list(layers)
        self._prompts: dict[Hashable, torch.Tensor] = {}
        self.tokens = self.differing = 0

    def packed(self, samples: Sequence[OmniSample], rows: Sequence[Row], packing: Packing) -> torch.Tensor | None:
        """Return the routed experts of a packed row, or None if vLLM reported none.

        A prompt that is computed once has one routing, that of its first completion. vLLM's may differ between
        completions, past the blocks that its prefix cache shares.
        """
        if not (own := self._of(samples)):
            return None
        for routed_experts, row in zip(own, rows, strict=True):
            prompt = routed_experts[: row.prompt]
            shared = self._prompts.setdefault((tuple(row.ids[: row.prompt]), row.media), prompt.clone())
            self.differing += int((shared.sort().values != prompt.sort().values).flatten(1).any(1).sum())
            prompt.copy_(shared)
        return packing.pack(own)

    def padded(self, samples: Sequence[OmniSample], labels: torch.Tensor) -> torch.Tensor | None:
        """Return the routed experts in ms-swift's own layout, as (rows, tokens, layers, top k), or None.

        `labels` is (rows, tokens). Each sample is found by its scored tokens, so either side may be padded.
        """
        if not (own := self._of(samples)):
            return None
        routed_experts = own[0].new_full((labels.numel(), *own[0].shape[1:]), UNROUTED)
        places = (labels.flatten() != UNSCORED).nonzero()[:, 0].tolist()
        for sample, values in zip(samples, own, strict=True):
            if scored := _scored(sample):
                start, places = places[0] - scored[0], places[len(scored) :]
                routed_experts[start : start + len(values)] = values
        return routed_experts.unflatten(0, labels.shape).to(labels.device)

    def _of(self, samples: Sequence[OmniSample]) -> list[torch.Tensor]:
        """Return each sample's routed experts, as (tokens, layers, top k).

        A token keeps the experts of the first turn that read it.
        """
        reported = [
            [(turn, deserialize_ndarray(turn.experts)) for turn in sample.vllm_turns if turn.experts is not None]
            for sample in samples
        ]
        shape = next((experts.shape[1:] for turns in reported for _, experts in turns), None)
        if shape is None:
            return []
        found = []
        for sample, turns in zip(samples, reported, strict=True):
            ids = list(sample.encoded["input_ids"])
            routed_experts = torch.full((len(ids), *shape), UNROUTED, dtype=torch.int16)
            for turn, experts in reversed(turns):
                known = experts[: turn.agrees_until(ids)]
                routed_experts[: len(known)] = self._checked(torch.tensor(known, dtype=torch.int16))
            read = routed_experts[: max(_scored(sample), default=0), 0, 0]
            self.tokens, self.differing = self.tokens + len(read), self.differing + int((read == UNROUTED).sum())
            found.append(routed_experts)
        return found

    def _checked(self, experts: torch.Tensor) -> torch.Tensor:
        if (experts[:, self._layers].sort().values.diff() == 0).any():
            raise ConfigError(
                "vLLM reports one expert twice for a token, so its MoE kernel does not record its routing. Set "
                '"moe_backend": "triton" in --vllm_engine_kwargs, or unset OMNI_GRPO_ROUTING_REPLAY.'
            )
        return experts


def _scored(sample: OmniSample) -> list[int]:
    return [at for at, label in enumerate(sample.encoded["labels"]) if label != UNSCORED]
