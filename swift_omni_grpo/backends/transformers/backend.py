"""The Backend of ms-swift's transformers trainer."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from swift.rlhf_trainers import GRPOConfig, GRPOTrainer
from swift.template import Template

from swift_omni_grpo.backend import Send
from swift_omni_grpo.backends.base import BaseBackend
from swift_omni_grpo.backends.preemption import Preemption
from swift_omni_grpo.backends.transformers import zero
from swift_omni_grpo.backends.transformers.weights import Weights
from swift_omni_grpo.guards.norms import Squares
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.recipe import given_flags


class TransformersBackend(BaseBackend):
    """Gives the features what they need from `GRPOTrainer`, under DDP, DeepSpeed or FSDP."""

    def __init__(self, trainer: GRPOTrainer, args: GRPOConfig, template: Template) -> None:
        super().__init__(trainer, args, template, args.device)
        self.weights = Weights(trainer)
        self.preemption = Preemption(args.enable_jit_checkpoint or "enable_jit_checkpoint" not in given_flags())
        self._skipped_norm: float | None = None

    @property
    def training(self) -> bool:
        return self._trainer.model.training

    def log(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._trainer._metrics["train" if self.training else "eval"][name].append(value)

    def export_weights(self, send: Send, full: bool) -> float | None:
        self._release_gathered()
        return self.weights.export(send, full)

    def _save_resumable(self, save_total_limit: int | None) -> None:
        self._release_gathered()
        with temporarily(self.args, save_only_model=False, save_total_limit=save_total_limit):
            self._trainer._save_checkpoint(self._trainer.model_wrapped, None)

    def _release_gathered(self) -> None:
        """Release the weights that ZeRO-3 keeps between a step's micro-batches, where it refuses to gather them."""
        optimizer = getattr(self._trainer.model_wrapped, "optimizer", None)
        if offload := getattr(optimizer, "parameter_offload", None):
            offload.partition_all_parameters()

    def gradient_norm(self) -> float | None:
        squares, scaler_reacts = self._squares()
        total = squares.values.sum()
        if self.world_size > 1:
            torch.distributed.all_reduce(total)
        norm = math.sqrt(total.item())
        return None if scaler_reacts and not math.isfinite(norm) else norm

    def gradient_shares(self) -> list[tuple[int, str, float]]:
        return self._squares()[0].by_module(self._trainer.model)

    @torch.no_grad()
    def scale_gradients(self, factor: float) -> None:
        """Multiply the complete gradient by `factor`. It does not work with an offloaded optimizer."""
        trainer = self._trainer
        plain = ((parameter, parameter.grad) for parameter in trainer.model.parameters())
        for _, gradient in zero.gradients(trainer.model_wrapped) if trainer.is_deepspeed_enabled else plain:
            if gradient is not None:
                gradient.mul_(factor)

    def skip_step(self, norm: float) -> None:
        self._skipped_norm = norm

    @contextlib.contextmanager
    def before_update(self, check_gradient: Callable[[], None]) -> Iterator[None]:
        """Wrap one micro-step. If an update follows, `check_gradient` runs before the gradient is clipped."""
        trainer, engine, self._skipped_norm = self._trainer, self._trainer.model_wrapped, None
        if not trainer.is_deepspeed_enabled:
            yield
            if trainer.accelerator.sync_gradients:
                check_gradient()
            return

        def checked_step(step: Callable[[], None] = engine.step) -> None:
            check_gradient()
            step() if self._skipped_norm is None else zero.skip(engine, step, self._skipped_norm)

        # DeepSpeed steps inside accelerate's backward, before any callback.
        with temporarily(engine, step=checked_step):
            yield

    def drop_skipped_gradient(self) -> None:
        """Clear the gradients of a skipped step, since optimizers ignore a parameter that has none.

        Call it after clipping, which computes the norm that is logged.
        """
        if self._skipped_norm is not None and not self._trainer.is_deepspeed_enabled:
            self._trainer.model.zero_grad(set_to_none=True)

    def _squares(self) -> tuple[Squares, bool]:
        """Return this rank's squared gradient norms, and whether fp16's loss scaler can still lower its scale.

        If it can, an overflow is routine.
        """
        trainer, accelerator, engine = self._trainer, self._trainer.accelerator, self._trainer.model_wrapped
        if trainer.is_deepspeed_enabled:
            return zero.squares(engine), zero.loss_scale(engine) > 1 and engine.dynamic_loss_scale()
        scale = accelerator.scaler.get_scale() if accelerator.scaler else 1
        copies = 1 if trainer.is_fsdp_enabled else accelerator.num_processes
        gradients = ((parameter, parameter.grad) for parameter in trainer.model.parameters())
        return Squares.of(gradients, accelerator.device, scale=scale, copies=copies), scale > 1
