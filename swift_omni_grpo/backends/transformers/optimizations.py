"""Decides which computation a run can leave out without changing its result, and says what it cannot."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from swift.rlhf_trainers import GRPOTrainer
from transformers.integrations import is_deepspeed_zero3_enabled

from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.compute.towers import equal_weights, has_dropout
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.host import logger, resolve

_TITLES = {
    "towers": "tower reuse",
    "prefix": "the shared prefix",
    "logits": "completion-only logits",
    "old_pass": "skipping the old-policy pass",
}
_ALL = tuple(_TITLES)


@dataclass(frozen=True)
class Optimizations:
    """It follows from the recipe and the model alone, so all ranks decide alike."""

    towers: bool = False
    prefix: bool = False
    logits: bool = False
    old_pass: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @classmethod
    def allowed(cls, trainer: GRPOTrainer, settings: Settings) -> "Optimizations":
        if not spec_of(trainer.template).shares_compute:
            return cls()
        allowed = cls(settings.tower_reuse, settings.shared_prefix, settings.completion_logits, settings.skip_old_pass)
        for cause, (applies, names) in _obstacles(trainer, settings).items():
            if applies:
                allowed = allowed._without(names, cause)
        args = trainer.args
        layout = args.per_device_train_batch_size, args.gradient_accumulation_steps, args.num_generations
        if allowed.prefix and (better := advice(*layout)):
            logger.warning(better)
        return allowed

    def with_a_teacher(self) -> "Optimizations":
        return self._without(_ALL, "a teacher_prompt or teacher_images column")

    def _without(self, names: tuple[str, ...], cause: str) -> "Optimizations":
        if lost := [_TITLES[name] for name in names if getattr(self, name)]:
            message = f"With {cause}, the trainer computes as stock ms-swift does, without {' or '.join(lost)}."
            logger.info_once(message, hash_id=message)
        return replace(self, **dict.fromkeys(names, False))


def _obstacles(trainer: GRPOTrainer, settings: Settings) -> dict[str, tuple[Any, tuple[str, ...]]]:
    """Each cause, whether this run has it, and what it rules out."""
    args, spec = trainer.args, spec_of(trainer.template)
    core, text = spec.core(trainer.model), spec.language_model(trainer.model)
    return {
        "sequence parallelism": (trainer.template.sequence_parallel_size > 1, _ALL),
        "Liger's loss": (trainer.use_liger_loss, _ALL),
        "a teacher": (trainer._has_teacher_explicit(), _ALL),
        "--torch_compile": (args.torch_compile, _ALL),
        "multi-turn rollouts": (
            trainer.multi_turn_scheduler or trainer.enable_server_multi_turn,
            ("towers", "prefix", "old_pass"),
        ),
        # It averages over tokens, so a prompt would count once in place of once for each completion.
        "a router loss": (
            getattr(args, "router_aux_loss_coef", 0) or getattr(text.config, "output_router_logits", False),
            ("prefix",),
        ),
        "sliding-window attention": (any(layer.self_attn.sliding_window for layer in text.layers), ("prefix",)),
        "OMNI_GRPO_COMPLETION_LOGITS=false": (not settings.completion_logits, ("prefix",)),
        "a rollout that serves several optimizer steps": (trainer.old_policy(), ("old_pass",)),
        "--kl_in_reward": (trainer.kl_in_reward and trainer.beta, ("old_pass",)),
        # Its scale follows the length of the input, and each completion gets noise of its own on the prompt.
        "NEFTune's noise": (args.neftune_noise_alpha, ("prefix", "old_pass")),
        "dropout (--lora_dropout is 0.05 unless you set it to 0)": (has_dropout(core), ("old_pass",)),
    }


def is_sharded(trainer: GRPOTrainer) -> bool:
    return is_deepspeed_zero3_enabled() or trainer.is_fsdp_enabled


def same_weights(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Under ZeRO-3 all ranks must call it, and all get the same answer."""
    if not is_deepspeed_zero3_enabled():
        return equal_weights(first, second)
    return equal_weights(first, second, lambda parameter: resolve("deepspeed:zero.GatheredParameters")([parameter]))
