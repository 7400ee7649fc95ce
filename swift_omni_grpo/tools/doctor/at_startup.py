"""Runs the doctor's cheap checks inside a run's own processes. Only what is sure to fail stops the run."""

import os
from collections.abc import Iterable, Sized
from typing import TYPE_CHECKING, Any

from swift.arguments import RLHFArguments, RolloutArguments

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.patches.data_loading import data_before_weights
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor import environment, parallelism, rewards, vllm_support
from swift_omni_grpo.tools.doctor.arithmetic import Batch, check_rows
from swift_omni_grpo.tools.doctor.findings import Finding
from swift_omni_grpo.tools.doctor.model_fit import check_routing_replay
from swift_omni_grpo.tools.doctor.output_folder import check_output_folder
from swift_omni_grpo.tools.doctor.vllm_rules import check_adapter, check_takes_weights
from swift_omni_grpo.utils.upstream import is_megatron, logger

if TYPE_CHECKING:
    from swift_omni_grpo.tools.doctor.flags import Arguments, TrainerArguments


def check_arguments(args: "Arguments") -> None:
    """Check a trainer's or a server's arguments as soon as the model is known, and raise ConfigError on errors."""
    serves = isinstance(args, RolloutArguments)
    if not (serves or hasattr(args, "rlhf_type")):
        return
    findings = list(environment.check_requirements()) if _speaks() else []
    if serves or (args.use_vllm and args.vllm_mode == "colocate"):
        asked = vllm_support.engine_of(args)
        findings += vllm_support.check_engine(args, asked)
        findings += () if serves else check_takes_weights(args, asked)
        if asked.lora_rank and not serves:
            findings += check_adapter(args, asked.lora_rank, args.model_meta.is_multimodal)
    findings += () if serves else (*check_routing_replay(args), *check_output_folder(args))
    if is_megatron(args):
        findings += parallelism.check_model_split(args, vllm_support.config_of(args))
    if isinstance(args, RLHFArguments):
        data_before_weights(_check_data)
    _conclude(findings)


def _check_data(args: "TrainerArguments") -> Any:
    """Check the rewards' names and the row count, and return the training and evaluation sets if it loaded them."""
    if getattr(args, "rlhf_type", None) not in ("grpo", "ppo") or not Settings.load().startup_checks:
        return None
    _conclude(rewards.check_names(args) if args.rlhf_type == "grpo" else ())
    if not args.dataset or args.streaming or args.use_ray or args.cached_dataset:
        return None
    train, _ = loaded = args.load_dataset()
    _conclude(check_rows(len(train), _batch(args)) if isinstance(train, Sized) else ())
    return loaded


def _batch(args: "TrainerArguments") -> Batch:
    sizes, ranks = args.training_args, args.global_world_size
    if args.rlhf_type == "ppo":
        return Batch.of_ppo(sizes.per_device_train_batch_size, sizes.gradient_accumulation_steps, ranks)
    return Batch.of_groups(sizes.generation_batch_size, sizes.num_generations)


def _speaks() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _conclude(findings: Iterable[Finding]) -> None:
    findings = list(findings)
    for finding in findings:
        if finding.level != "error" and _speaks():
            logger.warning(str(finding))
    if errors := [str(finding) for finding in findings if finding.level == "error"]:
        raise ConfigError("\n".join([*errors, "`omni-grpo doctor RECIPE` checks the rest without loading weights."]))
