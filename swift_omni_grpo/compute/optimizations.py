"""Decides which computation a run can leave out without changing its result, and says why it cannot.

The doctor and the trainers ask the same rules.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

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


@dataclass(frozen=True)
class Facts:
    """The properties of a run that decide which optimizations apply.

    A trainer reads them from its model and its rollouts, and the doctor infers them from the recipe.
    """

    multimodal: bool
    sequence_parallel: bool
    teacher: bool
    multi_turn: bool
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


def for_megatron(args: "MegatronArguments", spec: ModelSpec, settings: Settings) -> Optimizations:
    """Return the optimizations that apply under Megatron, which has tower reuse at most."""
    obstacles: Obstacles = {
        "Megatron": (True, ALL[1:]),
        "Megatron with a model other than the Omni families": (not (spec.packs_media and spec.has_audio), ALL),
        "OMNI_GRPO_TOWER_REUSE=false": (not settings.tower_reuse, ALL),
        "a teacher": (has_teacher(args), ALL),
        "--language_model_only": (args.language_model_only, ALL),
    }
    return _remaining(obstacles)


def for_transformers(
    args: "RLHFArguments | GRPOConfig", spec: ModelSpec, model: "PreTrainedModel", facts: Facts, settings: Settings
) -> Optimizations:
    """Return the optimizations that apply under `swift rlhf`. `model` need not have weights."""
    is_opaque = facts.multimodal and not spec.reads_media
    attention = None if is_opaque else other_attention(model, spec)
    router_logits = getattr(model.config.get_text_config(), "output_router_logits", False)
    takes_use_cache = spec.reads_media or "use_cache" in inspect.signature(model.forward).parameters
    obstacles: Obstacles = {
        "a model that takes only text": (not facts.multimodal, ("towers",)),
        "OMNI_GRPO_TOWER_REUSE=false": (
            not settings.tower_reuse,
            NEED_THE_TOWERS if spec.reads_media and not spec.packs_media else ("towers",),
        ),
        "OMNI_GRPO_SHARED_PREFIX=false": (not settings.shared_prefix, ("prefix",)),
        "OMNI_GRPO_COMPLETION_LOGITS=false": (not settings.completion_logits, NEED_THE_HEAD),
        "OMNI_GRPO_SKIP_OLD_PASS=false": (not settings.skip_old_pass, ("old_pass",)),
        "OMNI_GRPO_SKIP_TIED_GROUPS=false": (not settings.skip_tied_groups, ("zero_variance",)),
        "sequence parallelism": (facts.sequence_parallel, ALL),
        "a teacher": (facts.teacher, ALL),
        "--torch_compile": (args.torch_compile, ALL),
        # Its template may expand media inside the forward pass, so that the labels do not match the hidden states.
        "a multimodal model outside transformers' common interface": (is_opaque, ALL),
        "a model that takes no use_cache": (not takes_use_cache, NEED_THE_HEAD),
        "multi-turn rollouts": (facts.multi_turn, ("old_pass",)),
        # It averages over tokens, so a prompt would count once in place of once for each completion.
        "a router loss": (getattr(args, "router_aux_loss_coef", 0) or router_logits, ("prefix", "zero_variance")),
        str(attention): (attention, ("prefix",)),
        "a rollout that serves several optimizer steps": (facts.reuses_rollouts, ("old_pass",)),
        "--kl_in_reward": (args.kl_in_reward and args.beta, ("old_pass",)),
        # Its scale follows the length of the input, and each completion gets noise of its own on the prompt.
        "NEFTune's noise": (args.neftune_noise_alpha, ("prefix", "old_pass")),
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
    return _remaining(obstacles)


def _remaining(obstacles: Obstacles) -> Optimizations:
    """Return the optimizations that no obstacle rules out. Each of the others gets its first cause."""
    causes = [(name, cause) for cause, (applies, names) in obstacles.items() if applies for name in names]
    return Optimizations(dict(reversed(causes)))
