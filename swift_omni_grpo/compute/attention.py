"""Attention over packed groups, in which each completion sees its prompt and itself.

A prompt attends to itself causally. Completions attend to the prompt's keys followed by their own, which is a causal
pattern aligned to the lower right. sdpa's fused kernels take both patterns without a mask tensor. A sliding
window that is shorter than the keys needs one, and so does attention in both directions inside an image.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

from swift_omni_grpo.compute.blocks import BLOCKS, Block
from swift_omni_grpo.compute.recurrence import SharedRecurrence

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

NAME = "omni_shared_prefix"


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
    blocks: Sequence[Block] = options[BLOCKS]
    device, window = query.device.type, options.get("sliding_window") or None
    # The lower-right kernels are called past autocast.
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    sizes = [size for block in blocks for size in block.sizes]
    pieces = [states.to(dtype).squeeze(0).transpose(0, 1).split(sizes) for states in (query, key, value)]
    outputs = []
    for index, block in enumerate(blocks):
        if block.cache and not block.prompt:
            prompts = block.cache.read(module, dtype)
        else:
            queries, keys, values = (piece[2 * index].unflatten(0, (block.groups, block.prompt)) for piece in pieces)
            outputs.append(_attend(queries, keys, values, dropout, scaling, window, block.spans).flatten(0, 1))
            prompts = keys, values
            if block.cache:
                block.cache.write(module, keys, values)
        if block.width:
            queries, keys, values = (block.rectangle(piece[2 * index + 1]) for piece in pieces)
            in_reach = slice(-window if window else None, None)
            keys, values = _after_prompt(prompts[0][:, in_reach], keys), _after_prompt(prompts[1][:, in_reach], values)
            seen = _attend(queries.flatten(0, 1), keys, values, dropout, scaling, window).flatten(0, 1)
            outputs.append(block.unpadded(seen))
    return torch.cat(outputs)[None], None


def _after_prompt(prompts: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    return torch.cat([prompts[:, None].expand(-1, own.shape[1], -1, -1, -1), own], 2).flatten(0, 1)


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
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    dropout: float,
    scale: float | None,
    window: int | None,
    spans: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run sdpa on (batch, tokens, heads, head size) tensors. The queries are the last of the keys' tokens."""
    query, key, value = (states.transpose(1, 2) for states in (query, key, value))
    queries, keys, repeats = query.shape[2], key.shape[2], query.shape[1] // key.shape[1]
    mask: Any = None if queries == keys else causal_lower_right(queries, keys)
    if is_masked := spans is not None or bool(window and window < keys):
        mask = visible(queries, keys, window, spans, query.device)
    if repeats > 1 and (is_masked or not _fuses_grouped_heads(query, key, value, dropout)):
        key, value, repeats = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1), 1
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        **({"enable_gqa": True} if repeats > 1 else {}),
    ).transpose(1, 2)


def _fuses_grouped_heads(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> bool:
    """Return whether sdpa has a fused kernel for these inputs with fewer key heads than query heads.

    On a GPU only the flash kernel does. The memory-efficient one, which serves fp32, needs equal head counts.
    """
    if not query.is_cuda or torch.__version__ < "2.5":
        return query.is_cpu and torch.__version__ >= "2.9"
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout, False, True))


class _Switch:
    """A forward pre-hook that selects shared-prefix attention for the calls that carry a packed layout.

    A context manager would not do: gradient checkpointing calls the module again in the backward pass, after the
    context has ended.
    """

    def __init__(self, config: "PretrainedConfig") -> None:
        self._usual, self._shared = config, copy.copy(config)
        self._shared._attn_implementation_internal = NAME

    def __call__(self, module: Any, _arguments: object, options: dict[str, Any]) -> None:
        module.config = self._shared if BLOCKS in options else self._usual


def _run_layer(layer: torch.nn.Module, forward: Callable[..., object], *args: object, **options: Any) -> Any:
    """Run a decoder layer's `forward`, through the prefix KV cache if the call computes a prompt that has one."""
    block, run = options.get(BLOCKS, [None])[0], functools.partial(forward, *args, **options)
    return block.cache.run_layer(layer, run) if block and block.cache and block.prompt else run()


def no_mask(blocks: Sequence[Block]) -> dict[str, torch.Tensor]:
    """Return a dummy 4D `attention_mask` argument, which stops transformers from building a mask of its own."""
    return {"attention_mask": torch.zeros(1, 1, 1, 1, device=blocks[0].spread.device)}


@contextlib.contextmanager
def packed_as(blocks: Sequence[Block], language_model: "PreTrainedModel") -> Iterator[None]:
    """Make `language_model` treat its input as one row packed as `blocks`, for the duration of the context.

    Any other call of the model, `generate` included, keeps the attention that the user chose.
    """
    AttentionInterface.register(NAME, shared_prefix_attention)
    for layer in language_model.layers:
        hooked = getattr(layer, "self_attn", layer)
        if any(isinstance(hook, _Switch | SharedRecurrence) for hook in hooked._forward_pre_hooks.values()):
            continue
        layer.forward = functools.partial(_run_layer, layer, layer.forward)  # a hook could not skip the layer
        if hooked is layer:
            SharedRecurrence(layer)
        else:
            hooked.register_forward_pre_hook(_Switch(hooked.config), with_kwargs=True)

    def with_blocks(_module: torch.nn.Module, arguments: tuple[object, ...], options: dict[str, Any]) -> Any:
        return arguments, options | no_mask(blocks) | {BLOCKS: blocks, "use_cache": False}

    with language_model.register_forward_pre_hook(with_blocks, with_kwargs=True):
        yield
