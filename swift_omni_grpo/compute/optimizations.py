"""Decides which computation a run can leave out without changing its result, and says why it cannot.

The doctor and the trainers ask the same rules.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from swift_omni_grpo.compute.attention import other_attention
from swift_omni_grpo.models import ModelSpec
from swift_omni_grpo.settings import Settings

if TYPE_CHECKING:
    from swift.arguments import RLHFArguments
    from swift.megatron.arguments import MegatronArguments
    from swift.rlhf_trainers import GRPOConfig
    from transformers import PreTrainedModel

Name = Literal["towers", "prefix", "logits", "old_pass", "zero_variance"]
Obstacles = dict[str, tuple[object, tuple[Name, ...]]]  # by cause: whether this run has it, and what it rules out

TITLES: dict[Name, str] = {
    "towers": "tower reuse",
    "prefix": "shared prefix",
    "logits": "chunked log-probs",
    "old_pass": "no old-policy pass",
    "zero_variance": "no pass for zero-variance groups",
}
ALL = tuple(TITLES)
NEED_THE_HEAD: tuple[Name, ...] = ("logits", "prefix", "zero_variance")
# For a model whose own forward pass would skip a tower on some ranks.
NEED_THE_TOWERS: tuple[Name, ...] = ("towers", "prefix", "zero_variance")
NEED_PLAIN_ADVANTAGES: tuple[Name, ...] = ("old_pass", "zero_variance")


@dataclass(frozen=True)
class Facts:
    """The properties of a run that decide which optimizations apply.

    A trainer reads them from its model and its rollouts, and the doctor infers them from the recipe.
    """

    multimodal: bool
    sequence_parallel: bool
    teacher: bool
    reuses_rollouts: bool
    dropout: bool
    trains_towers: bool


@dataclass(frozen=True)
class Optimizations:
    """The set of optimizations that are on. It follows from the recipe and the model, so all ranks decide alike."""

    causes: Mapping[Name, str] = field(default_factory=dict)  # for each that is off

    def __contains__(self, name: Name) -> bool:
        return name not in self.causes

    def __bool__(self) -> bool:
        return len(self.causes) < len(ALL)

    def without(self, names: tuple[Name, ...], cause: str) -> "Optimizations":
        """Return a copy with `names` turned off because of `cause`. One that is off already keeps its first cause."""
        return Optimizations({**dict.fromkeys(names, cause), **self.causes})

    def by_title(self) -> dict[str, str | None]:
        """Return the cause that rules each optimization out, or None for one that is on."""
        return {title: self.causes.get(name) for name, title in TITLES.items()}


def has_teacher(args: "RLHFArguments | GRPOConfig | MegatronArguments") -> bool:
    """Return whether ms-swift's arguments name a teacher, which may be the model without its adapter."""
    return bool(args.teacher_model or args.teacher_model_server or getattr(args, "_teacher_use_disable_adapter", 0))


def has_router_loss(args: "MegatronArguments") -> bool:
    """Return whether Megatron's routers add a load-balancing loss."""
    coefficients = args.moe_aux_loss_coeff
    return any(coefficients if isinstance(coefficients, list) else [coefficients])


def for_megatron(
    args: "MegatronArguments", multimodal: bool, spec: ModelSpec, settings: Settings, dropout: bool
) -> Optimizations:
    """Return the optimizations that a recipe allows under `megatron rlhf`. The model's layers may rule out more."""
    facts = Facts(
        multimodal=multimodal,
        sequence_parallel=False,  # Megatron's splits only what lies between the layers
        teacher=has_teacher(args),
        reuses_rollouts=(args.steps_per_generation or 1) > 1,
        dropout=dropout,
        trains_towers=multimodal and not (args.freeze_vit and args.freeze_aligner),
    )
    balances = has_router_loss(args)
    recomputes_moe = args.recompute_granularity == "selective" and "moe" in args.recompute_modules
    obstacles: Obstacles = {
        "context parallelism": (args.context_parallel_size > 1, NEED_THE_HEAD),
        "--router_replay_mode": (args.router_replay_mode != "disabled", (*NEED_THE_HEAD, "old_pass")),
        "a virtual pipeline": (args.virtual_pipeline_model_parallel_size, NEED_THE_HEAD),
        "Megatron's FSDP": (args.use_megatron_fsdp, NEED_THE_HEAD),
        "multi-token prediction": (args.mtp_num_layers, NEED_THE_HEAD),
        "--language_model_only": (args.language_model_only, ("towers", "prefix")),
        "Megatron with a multimodal model outside the Qwen families": (
            multimodal and not spec.packs_media,
            NEED_THE_TOWERS,
        ),
        "recurrent layers under Megatron": (spec.has_delta_rule, ("prefix",)),
        "--apply_rope_fusion": (args.apply_rope_fusion, ("prefix",)),  # its kernel takes no position ids
        "a router z-loss": (args.moe_z_loss_coeff, ("prefix", "zero_variance")),
        "a router loss": (balances, ("zero_variance",)),
        "a router loss with padded rows, or with `moe` among --recompute_modules": (
            balances and (recomputes_moe or not args.padding_free or args.calculate_per_token_loss),
            ("prefix",),
        ),
    }
    return _remaining(_of_both_trainers(args, facts, settings, obstacles))


def for_transformers(
    args: "RLHFArguments | GRPOConfig", spec: ModelSpec, model: "PreTrainedModel", facts: Facts, settings: Settings
) -> Optimizations:
    """Return the optimizations that apply under `swift rlhf`. `model` need not have weights."""
    is_opaque = facts.multimodal and not spec.reads_media
    attention = None if is_opaque else other_attention(model, spec)
    router_logits = getattr(model.config.get_text_config(), "output_router_logits", False)
    takes_use_cache = spec.reads_media or "use_cache" in inspect.signature(model.forward).parameters
    obstacles: Obstacles = {
        "sequence parallelism": (facts.sequence_parallel, ALL),
        "--torch_compile": (args.torch_compile, ALL),
        # Its template may expand media inside the forward pass, so that the labels do not match the hidden states.
        "a multimodal model outside transformers' common interface": (is_opaque, ALL),
        "a model that takes no use_cache": (not takes_use_cache, NEED_THE_HEAD),
        # It averages over tokens, so a prompt would count once in place of once for each completion.
        "a router loss": (getattr(args, "router_aux_loss_coef", 0) or router_logits, ("prefix", "zero_variance")),
        str(attention): (attention, ("prefix",)),
        # Its scale follows the length of the input, and each completion gets noise of its own on the prompt.
        "NEFTune's noise": (args.neftune_noise_alpha, ("prefix", "old_pass")),
    }
    if spec.reads_media and not spec.packs_media:
        obstacles["OMNI_GRPO_TOWER_REUSE=false"] = not settings.tower_reuse, NEED_THE_TOWERS
    return _remaining(_of_both_trainers(args, facts, settings, obstacles))


def _of_both_trainers(args: Any, facts: Facts, settings: Settings, own: Obstacles) -> Obstacles:
    """Return the obstacles of both trainers, with one trainer's `own` after the off switches."""
    return {
        "a model that takes only text": (not facts.multimodal, ("towers",)),
        "OMNI_GRPO_TOWER_REUSE=false": (not settings.tower_reuse, ("towers",)),
        "OMNI_GRPO_SHARED_PREFIX=false": (not settings.shared_prefix, ("prefix",)),
        "OMNI_GRPO_COMPLETION_LOGITS=false": (not settings.completion_logits, NEED_THE_HEAD),
        "OMNI_GRPO_SKIP_OLD_PASS=false": (not settings.skip_old_pass, ("old_pass",)),
        "OMNI_GRPO_SKIP_TIED_GROUPS=false": (not settings.skip_tied_groups, ("zero_variance",)),
        **own,
        # Its log-probs less the old policy's are part of every token's advantage.
        "a teacher": (facts.teacher, NEED_PLAIN_ADVANTAGES),
        "a rollout that serves several optimizer steps": (facts.reuses_rollouts, ("old_pass",)),
        "--kl_in_reward": (args.kl_in_reward and args.beta, ("old_pass",)),
        "dropout (--lora_dropout is 0.05 unless you set it to 0)": (facts.dropout, ("old_pass",)),
        "a KL term (--beta is above 0)": (args.beta, ("zero_variance",)),
        "a loss that zero-variance groups take part in": (
            args.loss_type == "real" or args.top_entropy_quantile < 1 or args.num_generations == 1,
            ("zero_variance",),
        ),
        "--async_generate": (args.async_generate, ("zero_variance",)),  # for the metrics of its correction
        "metrics over every completion's log-probs": (
            args.log_entropy or args.log_rollout_offpolicy_metrics or args.rollout_importance_sampling_mode,
            ("zero_variance",),
        ),
        # A gradient of zero still moves a weight by its momentum, and DDP waits for it. A missing one does neither.
        "trained towers": (facts.trains_towers, ("zero_variance",)),
    }


def _remaining(obstacles: Obstacles) -> Optimizations:
    """Return the optimizations that no obstacle rules out. Each of the others gets its first cause."""
    causes = [(name, cause) for cause, (applies, names) in obstacles.items() if applies for name in names]
    return Optimizations(dict(reversed(causes)))
