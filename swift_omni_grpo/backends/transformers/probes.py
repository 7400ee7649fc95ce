"""Probes a model with small inputs, to verify that the optimizations reproduce its own results."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from swift_omni_grpo.backends.runner import Runner
from swift_omni_grpo.compute.attention import visible
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.packing import Packing, Row
from swift_omni_grpo.compute.plan import UNSCORED, PassPlan
from swift_omni_grpo.models import ModelSpec

_ROWS = [[*range(10, 22), *completion] for completion in ([30, 31, 32, 33], [40, 41, 42, 43])]
_PROMPT = 12


@dataclass
class Trace:
    """Records one forward pass: the language model's inputs, its attention masks and the LM head's outputs."""

    inputs: dict[str, Any] = field(default_factory=dict)
    masks: list[Any] = field(default_factory=list)
    heads: list[torch.Tensor] = field(default_factory=list)

    def alters(self, logits: torch.Tensor) -> bool:
        """Return whether the model's `logits` are not its head's, as after a scale or a cap."""
        return len(self.heads) != 1 or not torch.equal(self.heads[0], logits.float())

    def input_unlike(self, other: "Trace") -> str | None:
        """Return the name of a language-model argument that differs in the `other` pass, or None."""
        for name in sorted(self.inputs.keys() | other.inputs.keys()):
            ours, theirs = (_tensors(trace.inputs.get(name)) for trace in (self, other))
            if len(ours) != len(theirs) or not all(map(_is_close, ours, theirs)):
                return name
        return None

    def has_positions_of(self, whole: "Trace") -> bool:
        """Return whether this packed row, which lacks its last token, has the positions of the `whole` one."""
        ours, theirs = self.inputs["position_ids"], whole.inputs.get("position_ids")
        theirs = torch.arange(ours.shape[-1] + 1, device=ours.device) if theirs is None else theirs
        ours, theirs = (one.reshape(-1, one.shape[-1])[-3:] for one in (ours, theirs))  # a fourth row is for masks
        return bool((ours == theirs[:, :-1]).all())

    def has_pattern_of(self, plan: PassPlan) -> bool:
        """Return whether a prompt's tokens saw just those later tokens that they see in the packed `plan`."""
        (block,), size = plan.blocks, plan.blocks[0].prompt
        ahead = visible(size, size, None, block.spans, "cpu").triu(1)
        masks = [mask for mask in self.masks if isinstance(mask, torch.Tensor) and mask.ndim == 4]
        seen = [(mask if mask.dtype == torch.bool else mask == 0)[..., :size, :size].cpu().triu(1) for mask in masks]
        return all(torch.equal(one, ahead) for one in seen) if seen else not ahead.any()


@contextlib.contextmanager
def tracing(model: PreTrainedModel, spec: ModelSpec) -> Iterator[Trace]:
    """Yield a `Trace` that records the forward pass of `model` that runs within the context."""
    trace, decoder, head = Trace(), spec.language_model(model), spec.head(model)

    def keep_inputs(_module: torch.nn.Module, _args: object, options: dict[str, Any], _output: object) -> None:
        trace.inputs = options

    def keep_mask(_module: torch.nn.Module, _args: object, options: dict[str, Any], _output: object) -> None:
        trace.masks.append(options.get("attention_mask"))

    with contextlib.ExitStack() as stack:
        stack.enter_context(decoder.register_forward_hook(keep_inputs, with_kwargs=True))
        for layer in (layer for layer in getattr(decoder, "layers", ()) if hasattr(layer, "self_attn")):
            stack.enter_context(layer.self_attn.register_forward_hook(keep_mask, with_kwargs=True))
        if head is not None:
            stack.enter_context(head.register_forward_hook(lambda _, __, out: trace.heads.append(out.float().clone())))
        yield trace


def _tensors(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_close(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.shape == theirs.shape and torch.allclose(ours.float(), theirs.float(), rtol=0.02, atol=1e-3)


def changes_its_logits(model: PreTrainedModel, spec: ModelSpec, inputs: dict[str, Any]) -> bool:
    """Return whether the model changes its LM head's output, as by a scale or a cap.

    It runs a forward pass, so under ZeRO-3 all ranks must call it.
    """
    with torch.no_grad(), tracing(model, spec) as trace:
        return trace.alters(model(**inputs, use_cache=False).logits)


def some_tokens(device: torch.device) -> torch.Tensor:
    """Return two short rows of token ids that begin alike."""
    return torch.tensor(_ROWS, device=device)


def packs_alike(model: PreTrainedModel, spec: ModelSpec, device: torch.device) -> bool:
    """Return whether a small text group gets the same log-probs packed as row by row. Dropout must be off."""
    ids = some_tokens(device)
    rows = [Row.of(row, [UNSCORED] * _PROMPT + row[_PROMPT:], None, ()) for row in _ROWS]
    plan = Packing(rows, device).lay_out([torch.arange(ids.shape[1])], {})
    with torch.no_grad():
        logits = model(input_ids=ids, use_cache=False).logits[:, _PROMPT - 1 : -1]
        packed = Runner(model, spec, Head()).score(model, plan).logps
    return scores_alike(packed, logits.flatten(0, 1), plan, spec.head(model))


def scores_alike(logps: torch.Tensor, logits: torch.Tensor, plan: PassPlan, head: torch.nn.Module) -> bool:
    """Return whether `logps` are the plan's targets' under the model's own `logits`, as (targets, vocabulary)."""
    plain = logits.float().log_softmax(1).gather(1, plan.targets.to(logits.device)[:, None])[:, 0]
    exact = head.weight.dtype == torch.float32 and logits.is_cpu  # a GPU may round to TF32
    return (logps - plain).abs().mean().item() <= (1e-4 if exact else 0.25)
