"""Runs the doctor's cheap checks inside a run's own processes. Only what is sure to fail stops the run."""

from collections.abc import Sized
from typing import Any

from swift.arguments import RLHFArguments, RolloutArguments
from swift.utils import is_master

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.patches.data_loading import data_before_weights
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.doctor import batch, engine, environment, model_fit, output_folder, parallelism, rewards
from swift_omni_grpo.tools.doctor.findings import Finding
from swift_omni_grpo.tools.doctor.run_config import Arguments, RunConfig
from swift_omni_grpo.utils.upstream import is_megatron, logger

_checked: list[RLHFArguments] = []  # the patch that checks the data stays, and must leave other arguments alone


def check_arguments(args: Arguments, settings: Settings) -> None:
    """Check a trainer's or a server's arguments as soon as the model is known, and raise ConfigError on errors."""
    run = RunConfig(args, settings)
    if not (run.trains or isinstance(args, RolloutArguments)):
        return
    findings = list(environment.check_requirements()) if is_master() else []
    if not run.trains or (args.use_vllm and args.vllm_mode == "colocate"):
        findings += engine.check_engine(run, engine.engine_of(args))
    if run.trains:
        findings += [*model_fit.check_routing_replay(run), *output_folder.check_output_folder(vars(args))]
    if is_megatron(args):
        findings += parallelism.check_model_split(args, run.model_config)
    if isinstance(args, RLHFArguments) and args.rlhf_type in ("grpo", "ppo"):
        _checked.append(args)
        data_before_weights(_check_data)
    _report(findings)


def _check_data(args: RLHFArguments) -> Any:
    """Check the rewards' names and the row count, and return the training and evaluation sets if it loaded them."""
    if not any(args is one for one in _checked):
        return None
    _report(list(rewards.check_names(args)) if args.rlhf_type == "grpo" else [])
    if not args.dataset or args.streaming or args.use_ray or args.cached_dataset:
        return None
    train, _ = loaded = args.load_dataset()
    needed = batch.batch_of(args.rlhf_type, args.training_args, args.global_world_size)
    _report(list(batch.check_row_count(len(train), needed)) if isinstance(train, Sized) else [])
    return loaded


def _report(findings: list[Finding]) -> None:
    """Log the warnings on rank 0, and raise the errors as one ConfigError."""
    for finding in findings:
        if finding.level != "error" and is_master():
            logger.warning(str(finding))
    if errors := [str(finding) for finding in findings if finding.level == "error"]:
        raise ConfigError("\n".join([*errors, "`omni-grpo doctor RECIPE` checks the rest without loading weights."]))
