"""Shared-prefix attention for Megatron's layers, as two kinds of call to their own Transformer Engine attention."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_layer import TransformerLayer

from swift_omni_grpo.compute.blocks import Block, after_prompt, over_blocks
from swift_omni_grpo.compute.prefix_cache import States


@dataclass
class SharedPrefix(PackedSeqParams):
    """The layout of a packed row. Megatron hands it to each layer, in a recomputation too."""

    blocks: Sequence[Block] = ()  # with any padding as the last
    counts: torch.Tensor | None = None  # (tokens,): how often each token occurs in ms-swift's own layout


def enable_shared_prefix(layer: TransformerLayer) -> None:
    """Make a decoder layer's attention follow a `SharedPrefix` layout, in the calls that have one."""
    core = layer.self_attention.core_attention
    core.forward = functools.partial(_forward, core, core.forward)


def _forward(core: torch.nn.Module, original: Callable[..., torch.Tensor], *args: Any, **options: Any) -> torch.Tensor:
    """Attend over a query, key and value of (tokens, heads, head size), and return (tokens, heads x head size)."""
    if not isinstance(layout := options.get("packed_seq_params"), SharedPrefix):
        return original(*args, **options)

    def attend(mask: AttnMaskType, *qkv: torch.Tensor) -> torch.Tensor:
        # Transformer Engine's `sbhd` format. Rows are padded on the right, so a causal mask hides the padding too.
        rows = (states.transpose(0, 1).contiguous() for states in qkv)
        return original(*rows, None, attn_mask_type=mask).transpose(0, 1)

    def on_prompts(_block: Block, *qkv: torch.Tensor) -> tuple[torch.Tensor, States]:
        return attend(AttnMaskType.causal, *qkv), qkv[1:]

    def on_completions(prompts: States, queries: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        return attend(AttnMaskType.causal_bottom_right, queries, *map(after_prompt, prompts, own))

    inputs = [states[None] for states in args[:3]]
    return over_blocks(layout.blocks, core, inputs, args[0].dtype, on_prompts, on_completions)[0]
