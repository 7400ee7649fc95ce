"""Runs a planned forward pass through a model, with the computations of `compute/` in the place of the model's own.

Attention has a registry in transformers. The towers, the recurrent kernels and the LM head have
none, and a hook cannot skip a module's work, so each of those is replaced for the length of one call. Like `compute/`,
this module needs only torch and transformers.
"""

import contextlib
import copy
import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from swift_omni_grpo.compute.attention import shared_prefix_attention
from swift_omni_grpo.compute.blocks import BLOCKS, Block
from swift_omni_grpo.compute.clips import Media
from swift_omni_grpo.compute.encoders import Encoder
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.recurrence import Kernel, packed_convolution, packed_delta_rule
from swift_omni_grpo.compute.routing import Routers
from swift_omni_grpo.compute.towers import PackedTower, Tower
from swift_omni_grpo.errors import UpstreamError
from swift_omni_grpo.models import ModelSpec
from swift_omni_grpo.utils.overrides import temporarily

_ATTENTION = "omni_shared_prefix"
_PACKED_KERNELS: tuple[Kernel, Kernel] = packed_convolution, packed_delta_rule


class Scores(NamedTuple):
    """The result of a forward pass. `logps` and `entropies` are (targets,), and `probe` is (probed, vocabulary)."""

    logps: torch.Tensor
    entropies: torch.Tensor | None
    probe: torch.Tensor | None


@dataclass(frozen=True)
class Runner:
    """Runs plans through one model. `core` is that model without DDP's or DeepSpeed's wrapper."""

    core: PreTrainedModel
    spec: ModelSpec
    head: Head
    towers: Sequence[Tower] = ()
    routers: Routers | None = None

    def score(
        self, model: torch.nn.Module, plan: PassPlan, entropy: bool = False, probed: torch.Tensor | None = None
    ) -> Scores:
        """Run `plan` through `model`, which may be wrapped, and keep the whole logits of the `probed` targets."""
        lm_head, inputs, probes = self.spec.head(self.core), plan.inputs, []
        own_forward = lm_head.forward

        def head_forward(hidden: torch.Tensor) -> torch.Tensor:  # one call, so ZeRO-3 gathers the weight once
            hidden = hidden.flatten(0, -2)[plan.predictors.to(hidden.device)]
            if probed is not None:
                probes.append(self.head.logits(own_forward, hidden[probed.to(hidden.device)]))
            return self.head.log_probs(lm_head, own_forward, hidden, plan.targets, entropy)

        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily(lm_head, forward=head_forward))
            if plan.media is not None:
                stack.enter_context(reusing_features(self.towers, plan.media, inputs["input_ids"]))
            if plan.blocks:
                # With a 4D mask, transformers builds none of its own.
                mask = {"attention_mask": torch.zeros(1, 1, 1, 1, device=plan.targets.device)}
                stack.enter_context(_packed(self.spec.language_model(self.core), plan.blocks, mask))
                inputs = inputs if self.spec.packs_media else inputs | mask  # others may build it before the decoder
            if self.routers and plan.routed_experts is not None:
                stack.enter_context(self.routers.following(plan.routed_experts))
            values = model(**inputs, use_cache=False).logits
        return Scores(values[0], values[1].detach() if entropy else None, probes[0] if probes else None)


@contextlib.contextmanager
def reusing_features(
    towers: Iterable[Tower], media: Sequence[Media], input_ids: torch.Tensor | None = None
) -> Iterator[None]:
    """Give one forward pass the features of `media`, which has an entry for each prompt. Encoders need `input_ids`."""
    with contextlib.ExitStack() as stack:
        for tower in towers:
            if isinstance(tower, PackedTower):
                forward = functools.partial(tower.forward, tower.module.forward, deque(tower.clips_in(media)))
                stack.enter_context(temporarily(tower.module, forward=forward))
            elif isinstance(tower, Encoder):
                stack.enter_context(tower.merging(media, input_ids))
        yield


@contextlib.contextmanager
def _packed(decoder: PreTrainedModel, blocks: Sequence[Block], mask: dict[str, torch.Tensor]) -> Iterator[None]:
    """Make `decoder` treat its input as one row packed as `blocks`.

    The layout reaches each layer as a keyword, because gradient checkpointing calls the layer again in the backward
    pass, after this context has ended. A call without that keyword, as in `generate`, is unchanged.
    """
    AttentionInterface.register(_ATTENTION, shared_prefix_attention)
    added = mask | {BLOCKS: blocks, "use_cache": False}
    with contextlib.ExitStack() as stack:
        hook = decoder.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | added), with_kwargs=True)
        stack.enter_context(hook)
        for layer in decoder.layers:
            hooked = getattr(layer, "self_attn", layer)
            if not any(isinstance(one, _AttentionHook | _RecurrenceHook) for one in hooked._forward_pre_hooks.values()):
                hook = _RecurrenceHook(layer.linear_attn) if hooked is layer else _AttentionHook(hooked.config)
                hooked.register_forward_pre_hook(hook, with_kwargs=True)
        yield


class _AttentionHook:
    """An attention module's pre-hook, which selects shared-prefix attention for the calls that have a packed layout."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._usual, self._shared = config, copy.copy(config)
        self._shared._attn_implementation_internal = _ATTENTION

    def __call__(self, module: torch.nn.Module, _args: object, options: dict[str, Any]) -> None:
        module.config = self._shared if BLOCKS in options else self._usual


class _RecurrenceHook:
    """A recurrent layer's pre-hook, which has its `mixer` use the packed kernels in the calls with a packed layout."""

    def __init__(self, mixer: torch.nn.Module) -> None:
        self._blocks: Sequence[Block] = ()
        self._uncalled: set[str] = set()
        self._overrides = contextlib.ExitStack()
        mixer.register_forward_pre_hook(self._replace_kernels, with_kwargs=True)
        mixer.register_forward_hook(self._restore_kernels, always_call=True)  # a recomputation stops early, by raising

    def __call__(self, _layer: torch.nn.Module, _args: object, options: dict[str, Any]) -> None:
        self._blocks = options.get(BLOCKS, ())  # ms-swift drops keywords on the way to the mixer

    def _replace_kernels(self, mixer: Any, args: tuple[object, ...], options: dict[str, Any]) -> Any:
        if not self._blocks:
            return None
        self._uncalled = {name for _, name in _kernels(mixer)}
        for (owner, name), packed in zip(_kernels(mixer), _PACKED_KERNELS, strict=True):
            kernel = functools.partial(packed, self._blocks, mixer, getattr(owner, name))
            self._overrides.enter_context(temporarily(owner, **{name: functools.partial(self._call, name, kernel)}))
        return args, {name: value for name, value in options.items() if name != BLOCKS} | {"attention_mask": None}

    def _call(self, name: str, kernel: Kernel, /, *args: object, **options: object) -> Any:
        self._uncalled.discard(name)
        return kernel(*args, **options)

    def _restore_kernels(self, mixer: torch.nn.Module, _args: object, output: torch.Tensor | None) -> None:
        self._overrides.close()
        if self._blocks and self._uncalled and output is not None:
            raise UpstreamError(
                f"{type(mixer).__name__} does not call transformers' kernels, so its state cannot be shared. "
                "Set OMNI_GRPO_SHARED_PREFIX=false."
            )


def _kernels(mixer: Any) -> tuple[tuple[object, str], tuple[object, str]]:
    """Return the (owner, attribute) of the convolution and of the delta rule.

    The owner is the layer in transformers 5.12, and its Python module in 5.19.
    """
    if not hasattr(mixer, "chunk_gated_delta_rule"):
        file = sys.modules[type(mixer).__module__]
        return (file, "causal_conv1d_fn"), (file, "torch_chunk_gated_delta_rule")
    convolution = (mixer, "causal_conv1d_fn") if mixer.causal_conv1d_fn else (mixer.conv1d, "forward")
    return convolution, (mixer, "chunk_gated_delta_rule")
