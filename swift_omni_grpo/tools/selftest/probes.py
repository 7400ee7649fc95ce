"""A plugin for the self-test's runs, which adds a reward that always varies and records what no log shows."""

import copy
import json
import os
import re
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from swift_omni_grpo.backends.transformers.step import OmniGRPOTrainer
from swift_omni_grpo.compute.optimizations import ALL
from swift_omni_grpo.errors import SyncError
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards import reward
from swift_omni_grpo.tools.selftest.runs import FOUND, RUN, TRAINED_TWICE
from swift_omni_grpo.utils.upstream import wrap
from swift_omni_grpo.weight_sync.sender import WeightSync

if TYPE_CHECKING:
    from swift_omni_grpo.backends.megatron.step import OmniMegatronTrainer

_TRAINER = "swift_omni_grpo.backends.transformers.step:OmniGRPOTrainer"
_MEGATRON = "swift_omni_grpo.backends.megatron.step:OmniMegatronTrainer"


@reward
def selftest(completion: str) -> float:
    return sum(completion.encode()) % 101 / 100


def _note(**found: object) -> None:
    """Record values for the checks, on the first rank."""
    if os.environ.get("RANK", "0") == "0":
        with open(FOUND, "a") as file:
            print(json.dumps(found), file=file)


def _try_load_reports() -> None:
    """Send vLLM a tensor that it skips, and record the error with which that is reported."""

    @wrap("swift_omni_grpo.weight_sync.sender:WeightSync.push")
    def _(push: Callable[..., Any], sync: WeightSync) -> Any:
        if sync._backend.step == 0:  # vLLM's loader skips this name without a word. A full sync follows
            sync._target.begin(True)
            try:
                sync._target.send([("talker.weight", torch.ones(4, device=sync._backend.device))])
            except SyncError as error:
                _note(load_report=str(error))
        return push(sync)


def _note_sleep(trainer: OmniGRPOTrainer) -> None:
    _note(slept=trainer.engine.inner_model_executor.is_sleeping)


def _kill_the_engine(trainer: OmniGRPOTrainer) -> None:
    if trainer.state.global_step == 1:
        stacks = trainer.vllm_client.servers[0].http.stacks(patience=60)
        pids = dict(re.findall(r"^--- engine 0: (.+) \(pid (\d+)\)$", stacks, re.MULTILINE))
        # Without VLLM_ENABLE_V1_MULTIPROCESSING, the engine is its own worker.
        os.kill(int(pids.get("vLLM worker 0", pids["the engine process"])), signal.SIGKILL)


def _compare_ranks(trainer: OmniGRPOTrainer) -> None:
    sums = trainer.backend.gather([[weight.double().sum().item() for weight in trainer.model.parameters()]])
    _note(ranks=len(sums), ranks_agree=sums[0] == sums[-1])


def _train_twice(megatron: bool) -> None:
    """Train twice on one rollout, as stock ms-swift does and then with the optimizations, and compare the gradients."""
    kept: dict[str, Any] = {}

    @wrap(f"{_MEGATRON}._generate_completions" if megatron else f"{_TRAINER}._rollout_samples")
    def _same_rollout(
        rollout: Callable[..., Any], trainer: "OmniGRPOTrainer | OmniMegatronTrainer", rows: list[Any]
    ) -> Any:
        if not kept:
            kept.update(samples=rollout(trainer, rows), optimizations=trainer.passes.allowed, trainer=trainer)
        allowed = kept["optimizations"]
        trainer.passes.allowed = allowed if trainer.backend.step else allowed.without(ALL, "the self-test")
        return copy.deepcopy(kept["samples"])

    @wrap("swift_omni_grpo.guards.gradients:GradientGuard.judge")
    def _compare(judge: Callable[..., Any], *args: object) -> Any:
        trainer = kept["trainer"]
        weights = (trainer.unwrapped_models[0] if megatron else trainer.model).parameters()
        gradients = (getattr(weight, "main_grad", weight.grad) for weight in weights)
        ours = torch.cat([one.flatten().float() for one in gradients if one is not None])
        stock = kept.setdefault("gradient", ours)
        if stock is not ours:
            _note(gradient_error=max(trainer.backend.gather([((ours - stock).norm() / stock.norm()).item()])))
        return judge(*args)


def _after_each_rollout(action: Callable[[OmniGRPOTrainer], None]) -> None:
    @wrap(f"{_TRAINER}._compute_rewards_per_func")
    def _(score: Callable[..., Any], trainer: OmniGRPOTrainer, samples: list[OmniSample]) -> Any:
        action(trainer)
        return score(trainer, samples)


_AFTER_ROLLOUT = {"colocate": _note_sleep, "server": _kill_the_engine, "ranks": _compare_ranks}
_run = None if "rollout" in sys.argv[0] else os.environ[RUN]  # the server loads a recipe's plugins too
if _run in ("colocate", "server"):
    _try_load_reports()
if _run in _AFTER_ROLLOUT:
    _after_each_rollout(_AFTER_ROLLOUT[_run])
if _run in TRAINED_TWICE:
    _train_twice(megatron=_run == "megatron-savings")
