"""Overrides how ms-swift's Megatron GRPO trainer gets log-probs: for a teacher, the old policy and the loss."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.transformer.transformer_block import TransformerBlock
from swift.megatron.trainers import grpo_trainer
from swift.megatron.utils import get_padding_to
from swift.rlhf_trainers.utils import pad_logps_back_to_batch

from swift_omni_grpo.backends.megatron.trainer import GuardedTrainer
from swift_omni_grpo.backends.planning import PlannedBatch
from swift_omni_grpo.guards.perturbation import layers_of, rounding_differently
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily

Inputs = tuple[dict[str, Any], PlannedBatch]  # a micro-batch in ms-swift's layout, and its plan


class LogProbTrainer(GuardedTrainer):
    """Runs every forward pass through `Passes`, including those that the mismatch check asks for."""

    def _maybe_compute_logps(self, inputs: dict[str, Any], teacher_inputs: Inputs | None = None) -> dict[str, Any]:
        """Give a micro-batch its log-probs without gradients. Without old ones, the loss takes its own pass's."""
        batch = inputs["grpo_batch"]
        teacher_inputs = self.passes.for_teacher(batch) or teacher_inputs
        skips = "old_pass" in self.passes.allowed and self.backend.training and teacher_inputs is None
        return self._scored(inputs, teacher_inputs, skip_old_pass=skips)

    def _scored(self, inputs: dict[str, Any], teacher_inputs: Inputs | None, *, skip_old_pass: bool) -> dict[str, Any]:
        batch = inputs["grpo_batch"]
        with self.backend.phase("forward"):
            if self.parity.wants_perturbed:
                modules = (module for model in self.unwrapped_models for module in model.modules())
                layers = (layer for one in modules if isinstance(one, TransformerBlock) for layer in layers_of(one))
                no_others = temporarily(self, beta=0, _has_teacher_explicit=False)
                with rounding_differently(layers), no_others, self._passes_as(batch, inputs, "perturbed"):
                    super()._maybe_compute_logps(dict(inputs))
                batch.perturbed_logps = batch.old_per_token_logps
            with self._passes_as(batch, inputs, *["reference"] * bool(self.beta), None if skip_old_pass else "policy"):
                inputs = super()._maybe_compute_logps(inputs, teacher_inputs=teacher_inputs)
        self.parity.scored(batch, batch.old_per_token_logps)
        return inputs

    def _compute_teacher_logps(
        self, inputs: dict[str, Any], grpo_batch: PlannedBatch, teacher_inputs: Inputs | None = None
    ) -> torch.Tensor | None:
        own, batch = teacher_inputs or (inputs, grpo_batch)
        remap = grpo_trainer.remap_teacher_logps_to_student_frame if mpu.is_pipeline_last_stage() else lambda *_: None
        with (
            self._passes_as(batch, own, "teacher"),
            temporarily(grpo_trainer, remap_teacher_logps_to_student_frame=remap),
        ):
            return super()._compute_teacher_logps(inputs, grpo_batch, teacher_inputs)

    @contextlib.contextmanager
    def _passes_as(self, batch: PlannedBatch, inputs: dict[str, Any], *roles: str | None) -> Iterator[None]:
        """Make ms-swift's next passes over `batch` those of these `roles`, in order. None skips a pass."""
        remaining, stock = (
            iter(roles),
            functools.partial(grpo_trainer.MegatronGRPOTrainer.compute_per_token_logps, self),
        )

        def one_pass(model: torch.nn.Module, *args: object, **options: object) -> Any:
            if (role := next(remaining)) is None:
                return None, None
            places = self.parity.places_to_probe(batch) if role == "policy" else None
            if batch.is_planned:
                return self.passes.without_gradients(model, batch, role, places), None
            with self.passes.in_stocks_layout(model, batch, inputs["labels"], places):
                return stock(model, *args, **options)

        def as_they_are(logps_rmpad: torch.Tensor | None, **_: object) -> tuple[torch.Tensor | None, None]:
            return logps_rmpad, None

        padded = as_they_are if batch.is_planned else pad_logps_back_to_batch  # a plan's are in rows already
        with (
            temporarily(self, compute_per_token_logps=one_pass),
            temporarily(grpo_trainer, pad_logps_back_to_batch=padded),
        ):
            yield

    def _fresh_layout(self) -> tuple[int, int, int]:
        return self.micro_batch_size, mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()

    def _check_fresh(self, samples: list[OmniSample]) -> None:
        options = {"padding_to": get_padding_to(self.args), "router_replay_mode": self.args.router_replay_mode}
        with self._template_context(self.template), temporarily(self, beta=0, _has_teacher_explicit=False):
            inputs, batch = grpo_trainer.collate_to_grpo_micro_batch(
                samples, self.template, device=self.device, **options
            )
            self._scored(inputs | {"grpo_batch": batch}, None, skip_old_pass=False)
        self.parity.check_scored([batch])

    def forward_step(self, data_iterator: Iterator[Any], model: torch.nn.Module) -> Any:
        inputs = next(data_iterator)
        batch, in_step = inputs["grpo_batch"], self.args.pipeline_model_parallel_size == 1  # stages take turns
        with self.backend.watchdog.phase("forward", together=in_step):
            if batch.is_planned:
                output, entropies = self.passes.in_training(model, batch)
                return output, functools.partial(
                    self.loss_func, data={"grpo_batch": batch, "per_token_entropy": entropies}
                )
            with self.passes.in_stocks_layout(model, batch, inputs["labels"], self.parity.places_to_probe(batch)):
                return super().forward_step(iter([inputs]), model)

    def loss_func(self, output_tensor: torch.Tensor, data: dict[str, Any]) -> Any:
        batch = data["grpo_batch"]
        if batch.old_per_token_logps is None:
            batch.old_per_token_logps = output_tensor.detach()
            self.parity.scored(batch, output_tensor)
        loss, metrics = super().loss_func(output_tensor, data)
        if self.backend.training and self.backend.settings.gradient_guard:
            self.gradients.passed(loss.detach().clone(), batch.samples)
        return loss, metrics
