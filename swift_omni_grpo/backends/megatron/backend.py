"""The Backend of ms-swift's Megatron trainer."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from swift.megatron.arguments import MegatronRLHFArguments
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
from swift.megatron.utils import disable_forward_pre_hook, enable_forward_pre_hook, maybe_finalize_async_save
from swift.template import Template
from swift.utils import get_device

from swift_omni_grpo.backend import Send
from swift_omni_grpo.backends.base import BaseBackend
from swift_omni_grpo.backends.megatron import weights
from swift_omni_grpo.backends.megatron.gradients import shares
from swift_omni_grpo.backends.preemption import Preemption
from swift_omni_grpo.utils.overrides import temporarily


class MegatronBackend(BaseBackend):
    """Gives the features what they need from `MegatronGRPOTrainer`."""

    def __init__(self, trainer: MegatronGRPOTrainer, args: MegatronRLHFArguments, template: Template) -> None:
        super().__init__(trainer, args, template, torch.device(get_device()))
        self.preemption = Preemption(self.settings.megatron_jit_checkpoint)
        self._metrics: dict[bool, defaultdict[str, list[float]]] = {True: defaultdict(list), False: defaultdict(list)}
        self._skipping = False
        self._norm = 0.0

    @property
    def training(self) -> bool:
        return self._trainer.unwrapped_models[0].training

    def log(self, metrics: Mapping[str, float]) -> None:
        """Keep metrics for the next log line, apart from ms-swift's own.

        Only a pipeline's last stage reads ms-swift's, and all replicas must fill them alike.
        """
        for name, value in metrics.items():
            self._metrics[self.training][name].append(value)

    def take_metrics(self) -> dict[str, float]:
        """Return the mean of each metric logged in the current mode since the last call."""
        logged, self._metrics[self.training] = self._metrics[self.training], defaultdict(list)
        return {name: statistics.fmean(values) for name, values in logged.items()}

    def export_weights(self, send: Send, full: bool) -> float | None:
        # --overlap_param_gather leaves the other replicas' updates to the next pass.
        if self._trainer._pre_hook_enabled:
            for model in self._trainer.wrapped_models:
                model.start_param_sync(force_sync=True)
        return weights.export(self._trainer, send, full)

    def gradient_norm(self) -> float:
        return self._norm

    def gradient_shares(self) -> list[tuple[int, str, float]]:
        return shares(self._trainer.unwrapped_models[0], self._trainer.optimizer, self.device)

    def skip_step(self, norm: float) -> None:
        self._skipping = True

    @contextlib.contextmanager
    def before_update(self, first: Callable[[], None], check_gradient: Callable[[], None] | None) -> Iterator[None]:
        """Wrap one training step, so that `first` and `check_gradient` run once the gradient is complete, unclipped."""
        optimizer, self._skipping = self._trainer.optimizer, False

        def step(stock: Callable[[], Any] = optimizer.step) -> Any:
            with self.phase("optimizer"):
                first()
                return self._checked_step(stock, check_gradient) if check_gradient else stock()

        # Megatron's own check ends one rank, in mid-pass, on the first value that is not finite.
        config = self._trainer.wrapped_models[0].ddp_config
        unchecked = temporarily(config, check_for_nan_in_grad=False) if check_gradient else contextlib.nullcontext()
        with unchecked, temporarily(optimizer, step=step):
            yield

    def _checked_step(self, step: Callable[[], Any], check_gradient: Callable[[], None]) -> Any:
        """Run the optimizer's `step`, unless `check_gradient` skips it.

        The result is that of Megatron's step: whether the schedule moves on, the gradient norm, and the count of zeros.
        """
        optimizer = self._trainer.optimizer
        if optimizer.prepare_grads():  # fp16's loss scaler skips this one by itself
            return False, None, None
        self._norm = float(optimizer.get_grad_norm())
        check_gradient()
        if self._skipping:
            return True, self._norm, None
        with temporarily(optimizer, prepare_grads=lambda: False, get_grad_norm=lambda: self._norm):
            return step()

    def _save_resumable(self, save_total_limit: int | None) -> None:
        trainer, args = self._trainer, self.args
        whole = {"no_save_rng": False, "no_save_optim": args.tuner_type == "lora_llm"}  # for which ms-swift has none
        with contextlib.ExitStack() as stack:
            if trainer._pre_hook_enabled:
                disable_forward_pre_hook(trainer.wrapped_models)
                stack.callback(enable_forward_pre_hook, trainer.wrapped_models)
            with temporarily(args, **whole, async_save=False, save_total_limit=save_total_limit):
                trainer.save_checkpoint()

    def save(self, *, keep_all: bool = False) -> str | None:
        maybe_finalize_async_save(self.args, blocking=True)  # it may be this step's
        return super().save(keep_all=keep_all)
