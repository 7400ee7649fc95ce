"""Finds out whether the sliced head and the shared prefix give a model's own results, where no spec vouches."""

from typing import Any

import torch

from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import UNSCORED, Runner
from swift_omni_grpo.models import ModelSpec

_ROWS = [[*range(10, 22), *completion] for completion in ([30, 31, 32, 33], [40, 41, 42, 43])]
_PROMPT = 12
# What a short probe would not show.
_ATTENTION_OPTIONS = ("attention_chunk_size", "attn_logit_softcapping", "num_kv_shared_layers", "alibi")


def changes_its_logits(model: Any, spec: ModelSpec, inputs: dict[str, Any]) -> bool:
    """By a scale or a cap after its head, say. Under ZeRO-3 all ranks must call it."""
    head, given = spec.head(model), []
    if head is None:
        return True
    with torch.no_grad(), head.register_forward_hook(lambda _, __, logits: given.append(logits.float().clone())):
        logits = model(**inputs, use_cache=False).logits.float()
    return len(given) != 1 or not torch.equal(given[0], logits)


def other_attention(model: Any, spec: ModelSpec) -> str | None:
    """What its layers do besides full causal attention."""
    text = spec.language_model(model)
    config, layers = getattr(text, "config", None), getattr(text, "layers", ())
    kinds = set(getattr(config, "layer_types", None) or ())
    if "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None)):
        return "sliding-window attention"
    if spec.has_delta_rule:
        layers = [layer for layer in layers if hasattr(layer, "self_attn")]
    elif kinds - {"full_attention"} or any(isinstance(module, torch.nn.Conv1d) for module in text.modules()):
        return "recurrent or chunked layers"
    dispatches = spec.shares_compute or getattr(text, "_supports_attention_backend", False)  # Qwen3.5 does not say so
    if not (layers and dispatches and all(map(_has_own_attention, layers))):
        return "attention outside transformers' interface"
    if any(getattr(config, name, None) for name in _ATTENTION_OPTIONS) or hasattr(layers[0].self_attn, "sinks"):
        return "attention that is more than a softmax"
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return "RoPE that follows the input's length" if rope.get("rope_type") in ("dynamic", "longrope") else None


def _has_own_attention(layer: Any) -> bool:
    """LongLoRA and Unsloth put another forward in its place. accelerate's, for a device map, only wraps it."""
    attention = getattr(layer, "self_attn", None)
    forward = getattr(attention, "_old_forward", None) or getattr(attention, "forward", None)
    return forward is not None and forward.__module__ == type(attention).__module__


def packs_alike(model: Any, spec: ModelSpec, device: torch.device) -> bool:
    """Whether a small group of text gets the same log-probs packed as row by row. Dropout must be off."""
    ids = torch.tensor(_ROWS, device=device)
    rows = [Row.of(row, [UNSCORED] * _PROMPT + row[_PROMPT:], None, ()) for row in _ROWS]
    plan = Packing(rows, device).lay_out([torch.arange(ids.shape[1])], {})
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits[:, _PROMPT - 1 : -1]
        packed = Runner(model, spec, Head()).score(model, plan).logps
    plain = logits.float().log_softmax(2).gather(2, ids[:, _PROMPT:, None]).flatten()
    exact = spec.head(model).weight.dtype == torch.float32 and device.type == "cpu"  # a GPU may round to TF32
    return (packed - plain).abs().mean().item() <= (1e-4 if exact else 0.25)
