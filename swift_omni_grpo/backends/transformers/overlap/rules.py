"""Decides how much of a step may overlap with its sampling, and says why no more can."""

import math
from dataclasses import dataclass

from swift.rlhf_trainers import GRPOTrainer
from swift.rlhf_trainers.grpo_trainer import WINDOW_NORMALIZED_LOSS_TYPES

from swift_omni_grpo.rewards.guard import scores_groups_apart

# ms-swift's stages that take a whole rollout, and that an overlapped one does not go through.
_BYPASSED = (
    "_generate_and_score_completions", "_rollout_samples", "_generate_completions", "_fast_infer",
    "_infer_single_or_multi_turn", "_rollout", "_server_rollout", "_engine_infer", "_score_completions",
    "_compute_rewards_per_func",
)  # fmt: skip


@dataclass(frozen=True)
class Overlap:
    """What starts before a rollout has ended. It follows from the recipe, so all ranks decide alike."""

    rewards: bool
    passes: bool
    unit: int  # the fewest of a rank's samples that are whole groups and whole micro-batches, or else all of them
    cause: str | None  # that keeps the passes, or both, from overlapping

    def __str__(self) -> str:
        if self.passes:
            return "A group's rewards and passes start while the others are still being sampled."
        if self.rewards:
            return f"Rewards overlap with sampling, but passes wait for the whole rollout, because of {self.cause}."
        return f"Rewards and passes wait for the whole rollout, because of {self.cause}."


def divides_by_tokens(trainer: GRPOTrainer) -> bool:
    """Return whether the loss is divided by the number of tokens in the whole rollout."""
    return trainer.loss_type in WINDOW_NORMALIZED_LOSS_TYPES


def overlap_of(trainer: GRPOTrainer) -> Overlap:
    """Return what this trainer's recipe lets overlap."""
    args, backend, group = trainer.args, trainer.backend, trainer.num_generations
    size = args.per_device_train_batch_size * args.steps_per_generation
    unit = size if size % group else math.lcm(group, args.per_device_train_batch_size)
    layout = "a layout in which no rank can part its micro-batches into whole groups"
    methods = [vars(kind)[name] for kind in type(trainer).__mro__ for name in _BYPASSED if name in vars(kind)]
    ours = ("swift", "swift_omni_grpo", "trl")
    foreign = next((one for one in methods if getattr(one, "__module__", "").partition(".")[0] not in ours), None)
    rewards = zip(trainer.reward_func_names, trainer.reward_funcs, strict=False)
    whole = next((name for name, reward in rewards if not scores_groups_apart(reward)), None)
    of_both = {
        "a run without a server": not (args.use_vllm and args.vllm_mode == "server"),
        "OMNI_GRPO_OVERLAP=false": not backend.settings.overlap,
        "--async_generate, which samples a step ahead instead": backend.is_async,
        "multi-turn rollouts": trainer.has_turns,
        "sequence parallelism": trainer.template.sequence_parallel_size > 1,
        "a teacher": trainer._has_teacher_explicit(),
        f"the override of {getattr(foreign, '__name__', 'a method')}": foreign,
        f"the reward {whole}, which may need the whole batch (if not, set its `per_group = True`)": whole,
        layout: unit == size and not trainer.scoring.has_background,
    }
    zero = getattr(trainer.accelerator.state.deepspeed_plugin, "deepspeed_config", {}).get("zero_optimization", {})
    offloads = zero.get("cpu_offload") or (zero.get("offload_optimizer") or {}).get("device", "none") != "none"
    # Such a loss is scaled once the rollout has ended, which must reach all of its gradient and no other loss's.
    scaled_loss = f"--loss_type {trainer.loss_type} with"
    of_passes = {
        layout: unit == size,
        f"--scale_rewards {trainer.scale_rewards}": trainer.scale_rewards not in ("group", "none"),
        "--dynamic_sample": trainer.dynamic_sample,
        "a rollout that is not one optimizer step": (
            trainer.num_iterations > 1 or args.steps_per_generation != args.gradient_accumulation_steps
        ),
        f"{scaled_loss} an offloaded optimizer": divides_by_tokens(trainer) and offloads,
        f"{scaled_loss} Liger": divides_by_tokens(trainer) and args.use_liger_kernel,
        f"{scaled_loss} a second loss": divides_by_tokens(trainer)
        and (trainer.chord_sft_dataset or trainer.sdar_loss_coef),
    }
    cause = next((cause for cause, applies in [*of_both.items(), *of_passes.items()] if applies), None)
    return Overlap(rewards=not any(of_both.values()), passes=cause is None, unit=unit, cause=cause)
