"""Makes Megatron's load-balancing loss count a shared prompt once for each completion, as it does in stock ms-swift.

That loss depends on the tokens only through two sums for each expert: of the router's scores, and of its choices. A
prompt's sums are therefore multiplied, and go through the prefix KV cache as its keys and values do.
"""

from typing import Any

import torch
from megatron.core import mpu
from megatron.core.transformer.moe import router as routers

from swift_omni_grpo.backends.megatron.attention import SharedPrefix
from swift_omni_grpo.utils.overrides import temporarily


class RouterLoss:
    """Hooks one decoder layer and its router."""

    def __init__(self, layer: torch.nn.Module, router: routers.TopKRouter) -> None:
        self._router, self._routing, self._layout = router, router.routing, None
        layer.register_forward_pre_hook(self._note_layout, with_kwargs=True)
        router.routing = self._route

    def _note_layout(self, _layer: torch.nn.Module, _args: object, options: dict[str, Any]) -> None:
        self._layout = options.get("packed_seq_params")

    def _route(self, logits: torch.Tensor, padding_mask: torch.Tensor | None = None) -> Any:
        router, (layout, self._layout) = self._router, (self._layout, None)
        if not (isinstance(layout, SharedPrefix) and router.training):
            return self._routing(logits, padding_mask=padding_mask)
        # Without gradients too: a prompt's sums are needed before its layer is recomputed.
        choices, scores = routers.compute_routing_scores_for_aux_loss(
            logits.flatten(0, 1), router.topk, router.score_function, fused=router.config.moe_router_fusion
        )
        counted = self._counted(layout, choices.float(), scores.float())
        # With a padding mask, Megatron counts the tokens from their choices.
        no_padding = logits.new_zeros(logits.shape[:2], dtype=torch.bool)
        with temporarily(routers, compute_routing_scores_for_aux_loss=lambda *_, **__: counted):
            return self._routing(logits, padding_mask=no_padding)

    def _counted(self, layout: SharedPrefix, *values: torch.Tensor) -> list[torch.Tensor]:
        """Return this rank's (tokens, experts) `values`, changed so that their sums are those of ms-swift's layout."""
        block, counts, tokens = layout.blocks[0], torch.as_tensor(layout.counts), len(values[0])
        first = mpu.get_tensor_model_parallel_rank() * tokens if tokens < len(counts) else 0  # sequence parallelism
        counts = counts[first : first + tokens, None]
        if block.cache is None:
            return [one * counts for one in values]
        in_prompt = torch.arange(first, first + tokens, device=counts.device)[:, None] < block.prompt
        if block.prompt:
            sums = tuple((one * in_prompt).sum(0, keepdim=True) for one in values)
            block.cache.write(self._router, *sums)
        else:
            sums = block.cache.read(self._router, torch.float32)
        added = (torch.nn.functional.pad(total * block.group_size, (0, 0, 0, tokens - 1)) for total in sums)
        return [one * counts * ~in_prompt + total for one, total in zip(values, added, strict=True)]
