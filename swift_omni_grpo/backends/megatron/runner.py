"""Runs a planned forward pass through one stage of a Megatron model."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from mcore_bridge.model.gpt_model import GPTModel
from megatron.core import mpu, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.moe.router import TopKRouter
from swift.megatron.arguments import MegatronArguments
from swift.megatron.trainers.utils import prepare_batch
from swift.megatron.utils import get_padding_to
from swift.template import Template
from torch.nn.functional import pad

from swift_omni_grpo.backends.megatron.attention import SharedPrefix, enable_shared_prefix
from swift_omni_grpo.backends.megatron.router_loss import RouterLoss
from swift_omni_grpo.backends.runner import Scores, reusing_features
from swift_omni_grpo.compute.blocks import Block
from swift_omni_grpo.compute.head import Head
from swift_omni_grpo.compute.optimizations import NEED_THE_HEAD, Optimizations
from swift_omni_grpo.compute.plan import PassPlan
from swift_omni_grpo.compute.towers import Tower, Towers
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.utils.overrides import temporarily

Forward = Callable[[dict[str, Any]], torch.Tensor | None]  # runs the stage on a model's inputs


def _language_model(model: torch.nn.Module) -> Any:
    return getattr(model, "language_model", model)


def supported(model: torch.nn.Module, allowed: Optimizations) -> Optimizations:
    """Return `allowed` without what this stage's layers rule out."""
    text = _language_model(model)
    config, head = text.config, getattr(text, "output_layer", None)
    is_plain = all(getattr(type(text), name) is getattr(GPTModel, name) for name in ("forward", "_postprocess"))
    if not is_plain or (head is not None and type(head) is not tensor_parallel.ColumnParallelLinear):
        return allowed.without(NEED_THE_HEAD, "a model with a forward pass or a head of its own")
    if config.window_size or any(type(layer.self_attention) is not SelfAttention for layer in text.decoder.layers):
        allowed = allowed.without(("prefix",), "recurrent layers, a sliding window or latent attention")
    if (config.rope_scaling or {}).get("rope_type") in ("dynamic", "longrope"):
        allowed = allowed.without(("prefix",), "RoPE that follows the input's length")
    if config.num_moe_experts and (config.moe_router_enable_expert_bias or config.moe_expert_capacity_factor):
        allowed = allowed.without(("prefix", "zero_variance"), "a router with an expert bias or a capacity")
    return allowed


class StageRunner:
    """Runs plans through this rank's stage of one model."""

    def __init__(
        self, model: torch.nn.Module, template: Template, args: MegatronArguments, allowed: Optimizations
    ) -> None:
        """Prepare the unwrapped `model`, whose rows `template` encodes, for the optimizations that are `allowed`."""
        self._text, self._args, self._pad = _language_model(model), args, template.tokenizer.pad_token_id
        self.towers: Sequence[Tower] = ()
        if "towers" in allowed and mpu.is_pipeline_first_stage():
            towers = spec_of(template).towers(model.visual)
            self.towers = Towers(*towers, sharded=args.use_megatron_fsdp, skips_dummies=True)
        for layer in self._text.decoder.layers if "prefix" in allowed else ():
            enable_shared_prefix(layer)
            for router in layer.modules():
                if isinstance(router, TopKRouter) and router.is_aux_loss_enabled():
                    RouterLoss(layer, router)

    def score(
        self, forward: Forward, plan: PassPlan, head: Head, entropy: bool = False, probed: torch.Tensor | None = None
    ) -> Scores | torch.Tensor | None:
        """Run `plan`, and return its scores on a pipeline's last stage, or else what `forward` returns."""
        inputs, probes = self._packed(plan) if plan.blocks else self._in_stocks_layout(plan), []

        def head_forward(hidden: torch.Tensor, weight: Any = None, **_: object) -> Any:
            layer = self._text.output_layer
            if layer.sequence_parallel:
                hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
            hidden = hidden.transpose(0, 1).flatten(0, 1)[plan.predictors]
            if not layer.sequence_parallel:  # whose gather sums the ranks' gradients already
                hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
            weight = layer.weight if weight is None else weight  # a tied one is handed in
            shard = head.of_shard(
                mpu.get_tensor_model_parallel_rank() * len(weight), mpu.get_tensor_model_parallel_group()
            )
            if probed is not None:
                logits = shard.logits(lambda some: torch.nn.functional.linear(some, weight, layer.bias), hidden[probed])
                probes.append(tensor_parallel.gather_from_tensor_model_parallel_region(logits))
            return shard.chunked(hidden, weight, layer.bias, plan.targets, entropy).T, None  # transposed back next

        with contextlib.ExitStack() as stack:
            if plan.media is not None:
                stack.enter_context(reusing_features(self.towers, plan.media))
            if not mpu.is_pipeline_last_stage():
                return forward(inputs)
            with temporarily(self._text.output_layer, forward=head_forward):
                values: Any = forward(inputs)
        return Scores(values[0], values[1].detach() if entropy else None, probes[0] if probes else None)

    def _in_stocks_layout(self, plan: PassPlan) -> dict[str, Any]:
        inputs = prepare_batch(self._args, plan.inputs | {"labels": plan.inputs["input_ids"]})
        return {name: value for name, value in inputs.items() if name != "labels"}

    def _packed(self, plan: PassPlan) -> dict[str, Any]:
        """Return a packed row's inputs, padded as Megatron needs. A router loss counts ms-swift's own padding too."""
        ids, positions = plan.inputs["input_ids"], plan.inputs["position_ids"]
        padding = plan.padding + -(plan.tokens + plan.padding) % (get_padding_to(self._args) or 1)
        counts = [count for block in plan.blocks for count in block.counts()]
        counts += [1] * plan.padding + [0] * (padding - plan.padding)
        bounds, longest = ids.new_tensor([0, len(counts)], dtype=torch.int32), int(positions.max()) + 1
        layout = SharedPrefix("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
        blocks = [*plan.blocks, Block(1, padding, ())] if padding else plan.blocks
        return plan.inputs | {
            "input_ids": pad(ids, (0, padding), value=self._pad),
            "position_ids": pad(positions, (0, padding)),
            "attention_mask": None,
            "packed_seq_params": replace(layout, blocks=blocks, counts=ids.new_tensor(counts)),
        }
