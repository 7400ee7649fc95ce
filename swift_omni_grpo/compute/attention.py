"""Attention over packed groups, in which each completion sees its prompt and itself.

A prompt attends to itself causally. Completions attend to the prompt's keys followed by their own, which is a causal
pattern aligned to the lower right. sdpa's fused kernels take both patterns without a mask tensor. A sliding
window that is shorter than the keys needs one, and so does attention in both directions inside an image.
"""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention.bias import causal_lower_right

from swift_omni_grpo.compute.blocks import BLOCKS, Block, after_prompt, over_blocks
from swift_omni_grpo.compute.prefix_cache import States
from swift_omni_grpo.models import ModelSpec

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# What a short probe would not show.
_ATTENTION_OPTIONS = (
    "attention_chunk_size", "attn_logit_softcapping", "num_kv_shared_layers", "alibi", "use_bidirectional_attention",
)  # fmt: skip


def shared_prefix_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Compute attention over a packed row, as a function of transformers' attention interface.

    `query`, `key` and `value` are (1, heads, tokens, head size), and the output is (1, tokens, heads, head size). The
    layout comes from `options[BLOCKS]`, and `attention_mask` is ignored.
    """
    device, window = query.device.type, options.get("sliding_window") or None
    # The lower-right kernels are called past autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype

    def on_prompts(block: Block, *qkv: torch.Tensor) -> tuple[torch.Tensor, States]:
        return _attend(qkv, dropout, scaling, window, block.spans), qkv[1:]

    def on_completions(prompts: States, queries: torch.Tensor, *own: torch.Tensor) -> torch.Tensor:
        in_reach = (states[:, -window:] if window else states for states in prompts)
        return _attend((queries, *map(after_prompt, in_reach, own)), dropout, scaling, window)

    inputs = [states.to(dtype).transpose(1, 2) for states in (query, key, value)]
    return over_blocks(options[BLOCKS], module, inputs, dtype, on_prompts, on_completions), None


def visible(
    queries: int, keys: int, window: int | None, spans: torch.Tensor | None, device: torch.device | str
) -> torch.Tensor:
    """Return which keys each query sees, as (groups or 1, 1, queries, keys). The queries are the last tokens."""
    seen = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    seen = seen.triu(keys - queries - window + 1) if window else seen
    if spans is None:
        return seen
    rows, columns = spans.to(device)[:, None, :, None], spans.to(device)[:, None, None, :]
    return seen | ((rows == columns) & (rows > 0))


def _attend(
    qkv: States, dropout: float, scale: float | None, window: int | None, spans: torch.Tensor | None = None
) -> torch.Tensor:
    """Run sdpa on queries, keys and values of shape (batch, tokens, heads, head size).

    The queries are the last of the keys' tokens.
    """
    query, key, value = (states.transpose(1, 2) for states in qkv)
    queries, keys, repeats = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    mask: Any = None if queries == keys else causal_lower_right(queries, keys)
    if is_masked := spans is not None or bool(window and window < keys):
        mask = visible(queries, keys, window, spans, query.device)
    if repeats > 1 and (is_masked or not _fuses_grouped_heads(query, key, value, dropout)):
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    grouped = {"enable_gqa": True} if repeats > 1 else {}  # which torch 2.4 lacks
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, scale=scale, **grouped
    ).transpose(1, 2)


def _fuses_grouped_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> bool:
    """Return whether sdpa has a fused kernel for these inputs with fewer key heads than query heads.

    On a GPU only the flash kernel does. The memory-efficient one, which serves fp32, needs equal head counts.
    """
    if not query.is_cuda or torch.__version__ < "2.5":
        return query.is_cpu and torch.__version__ >= "2.9"
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, False, True))


def other_attention(model: "PreTrainedModel", spec: ModelSpec) -> str | None:
    """Return what the model's layers do that rules out a shared prefix, or None if nothing does.

    Causal attention, with or without a sliding window, can be shared, and so can a spec's delta-rule layers.
    """
    text = spec.language_model(model)
    config, layers = getattr(text, "config", None), getattr(text, "layers", ())
    kinds = set(getattr(config, "layer_types", None) or ())
    slides = "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None))
    if spec.has_delta_rule:
        layers = [layer for layer in layers if hasattr(layer, "self_attn")]
    elif kinds - {"full_attention", "sliding_attention"} or any(
        isinstance(module, torch.nn.Conv1d) for module in text.modules()
    ):
        return "recurrent or chunked layers"
    dispatches = spec.packs_media or getattr(text, "_supports_attention_backend", False)  # Qwen3.5 does not say so
    if not (layers and dispatches and all(map(_has_own_attention, layers))):
        return "attention outside transformers' interface"
    if slides and "sliding_window=" not in inspect.getsource(type(layers[0].self_attn).forward):
        return "a sliding window that is only in the attention mask"
    if any(getattr(config, name, None) for name in _ATTENTION_OPTIONS) or hasattr(layers[0].self_attn, "sinks"):
        return "attention that is more than a softmax"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return "RoPE that follows the input's length" if rope.get("rope_type") in ("dynamic", "longrope") else None


def _has_own_attention(layer: torch.nn.Module) -> bool:
    """LongLoRA and Unsloth put another forward in its place. accelerate's, for a device map, only wraps it."""
    attention = getattr(layer, "self_attn", None)
    forward = getattr(attention, "_old_forward", None) or getattr(attention, "forward", None)
    return forward is not None and forward.__module__ == type(attention).__module__
