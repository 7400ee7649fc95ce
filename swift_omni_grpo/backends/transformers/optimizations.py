"""Decides which computation a run can leave out without changing its result, and says what it cannot."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import gather_object
from swift.rlhf_trainers import GRPOTrainer
from transformers.integrations import is_deepspeed_zero3_enabled

from swift_omni_grpo.compute import proof
from swift_omni_grpo.compute.layout import advice
from swift_omni_grpo.compute.towers import equal_weights, has_dropout, is_trained
from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.host import logger, resolve

_TITLES = {
    "towers": "tower reuse",
    "prefix": "the shared prefix",
    "logits": "the sliced head",
    "old_pass": "skipping the old-policy pass",
    "tied": "skipping tied groups",
}
_ALL = tuple(_TITLES)
_NEED_THE_HEAD = ("logits", "prefix", "tied")


@dataclass(frozen=True)
class Optimizations:
    """It follows from the recipe and the model alone, so all ranks decide alike."""

    towers: bool = False
    prefix: bool = False
    logits: bool = False
    old_pass: bool = False
    tied: bool = False

    def __bool__(self) -> bool:
        return any(vars(self).values())

    @classmethod
    def allowed(cls, trainer: GRPOTrainer, settings: Settings) -> "Optimizations":
        towers = settings.tower_reuse and spec_of(trainer.template).shares_compute
        tied = settings.skip_tied_groups and not trainer.beta  # else even a tied group has a gradient
        logits = settings.completion_logits or settings.routing_replay  # which is then refused below
        allowed = cls(towers, settings.shared_prefix, logits, settings.skip_old_pass, tied)
        for cause, (applies, names) in _obstacles(trainer, settings).items():
            if applies:
                allowed = allowed.without(names, cause)
        args = trainer.args
        steps = min(args.gradient_accumulation_steps, args.steps_per_generation)
        layout = args.per_device_train_batch_size, steps, args.num_generations, args.world_size
        if allowed.prefix and (better := advice(*layout)):
            logger.warning(better)
        return allowed

    def proven(self, trainer: GRPOTrainer, text: dict[str, Any]) -> "Optimizations":
        """Collective: less what a model without a spec fails on a little `text`. DeepSpeed must have wrapped it."""
        model, spec, allowed = trainer.model, spec_of(trainer.template), self
        if spec.shares_compute or not self.logits:
            return self
        was_training = model.training
        try:
            if any(gather_object([proof.changes_its_logits(model.eval(), spec, text)])):
                allowed = self.without(_NEED_THE_HEAD, "a model that alters its head's logits")
            elif self.prefix and not all(gather_object([proof.packs_alike(model, spec, trainer.args.device)])):
                allowed = self.without(("prefix",), "a model that gives packed rows other log-probs")
        finally:
            model.train(was_training)
        return allowed

    def for_rollout(self, trainer: GRPOTrainer, samples: list[OmniSample]) -> "Optimizations":
        """Collective."""
        if self and any(gather_object([any(sample.build_teacher_view() for sample in samples)])):
            return self.without(_ALL, "a teacher_prompt or teacher_images column")
        if trainer.dynamic_num_samples:  # ms-swift then cuts up the micro-batches
            return self.without(_ALL, "a scheduler that returns several samples for a request")
        return self

    def without(self, names: tuple[str, ...], cause: str) -> "Optimizations":
        if self.logits and "logits" in names and Settings.load().routing_replay:
            raise ConfigError(f"OMNI_GRPO_ROUTING_REPLAY does not work with {cause}. Unset it.")
        if lost := [_TITLES[name] for name in names if getattr(self, name)]:
            message = f"With {cause}, the trainer computes as stock ms-swift does, without {' or '.join(lost)}."
            logger.info_once(message, hash_id=message)
        return replace(self, **dict.fromkeys(names, False))


def _obstacles(trainer: GRPOTrainer, settings: Settings) -> dict[str, tuple[Any, tuple[str, ...]]]:
    """Each cause, whether this run has it, and what it rules out."""
    args, model, spec = trainer.args, trainer.model, spec_of(trainer.template)
    unknown_media = trainer.is_multimodal and not spec.shares_compute
    attention = None if unknown_media else proof.other_attention(model, spec)
    towers = filter(None, spec.towers(model)) if spec.shares_compute else ()
    router_logits = getattr(model.config.get_text_config(), "output_router_logits", False)
    return {
        "sequence parallelism": (trainer.template.sequence_parallel_size > 1, _ALL),
        "a teacher": (trainer._has_teacher_explicit(), _ALL),
        "--torch_compile": (args.torch_compile, _ALL),
        # Its template may expand media inside the forward pass, so that the labels do not match the hidden states.
        "a multimodal model without a spec": (unknown_media, _ALL),
        "a model that takes no use_cache": (
            not spec.shares_compute and "use_cache" not in trainer.model_kwarg_keys,
            _NEED_THE_HEAD,
        ),
        "multi-turn rollouts": (trainer.multi_turn_scheduler or trainer.enable_server_multi_turn, ("old_pass",)),
        # It averages over tokens, so a prompt would count once in place of once for each completion.
        "a router loss": (getattr(args, "router_aux_loss_coef", 0) or router_logits, ("prefix", "tied")),
        str(attention): (attention, ("prefix",)),
        "OMNI_GRPO_COMPLETION_LOGITS=false": (not settings.completion_logits, _NEED_THE_HEAD),
        "a rollout that serves several optimizer steps": (trainer.old_policy(), ("old_pass",)),
        "--kl_in_reward": (trainer.kl_in_reward and trainer.beta, ("old_pass",)),
        # Its scale follows the length of the input, and each completion gets noise of its own on the prompt.
        "NEFTune's noise": (args.neftune_noise_alpha, ("prefix", "old_pass")),
        "dropout (--lora_dropout is 0.05 unless you set it to 0)": (has_dropout(spec.core(model)), ("old_pass",)),
        "a loss that tied groups take part in": (
            args.loss_type == "real" or args.top_entropy_quantile < 1 or args.num_generations == 1,
            ("tied",),
        ),
        "metrics over every completion's log-probs": (
            args.log_entropy or args.log_rollout_offpolicy_metrics or args.rollout_importance_sampling_mode,
            ("tied",),
        ),
        # A gradient of zero still moves a weight by its momentum, and DDP waits for it. A missing one does neither.
        "trained towers": (any(map(is_trained, towers)), ("tied",)),
    }


def is_sharded(trainer: GRPOTrainer) -> bool:
    return is_deepspeed_zero3_enabled() or trainer.is_fsdp_enabled


def same_weights(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    """Under ZeRO-3 all ranks must call it, and all get the same answer."""
    if not is_deepspeed_zero3_enabled():
        return equal_weights(first, second)
    return equal_weights(first, second, lambda parameter: resolve("deepspeed:zero.GatheredParameters")([parameter]))
