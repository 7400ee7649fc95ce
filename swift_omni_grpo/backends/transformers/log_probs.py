"""Overrides how ms-swift's GRPO trainer gets log-probs: for a teacher, the old policy, the reference and the loss."""

import contextlib
import functools
from typing import Any

import torch
from swift.rl_core.data import GRPOBatch
from swift.rlhf_trainers import grpo_trainer

from swift_omni_grpo.backends.planning import PlannedBatch
from swift_omni_grpo.backends.transformers.passes import Role, Scores
from swift_omni_grpo.backends.transformers.trainer import GuardedTrainer
from swift_omni_grpo.guards.learning import ENTROPY
from swift_omni_grpo.guards.perturbation import layers_of, rounding_differently
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily


class LogProbTrainer(GuardedTrainer):
    """Runs every forward pass through `_one_pass`, including those that the mismatch check asks for."""

    def _compute_teacher_logps(self, inputs: dict[str, Any], batch: PlannedBatch, **options: Any) -> torch.Tensor:
        teacher, one_pass = self.passes.teacher, functools.partial(self._one_pass, "teacher")
        reading: Any = teacher.reading(batch) if teacher else contextlib.nullcontext({})
        with temporarily(self, _get_per_token_logps_and_entropies=one_pass), reading as own:
            return super()._compute_teacher_logps(inputs, batch, **options | own)

    def _passes_before_training(self, inputs: list[dict[str, Any]], *, skip_old_pass: bool) -> None:
        """Give each micro-batch its log-probs without gradients. Without old ones, the loss takes its own pass's."""
        if not skip_old_pass:
            for batch, logps in self._logps_of(inputs, self.model, "policy"):
                batch.old_per_token_logps = logps
        if self.beta:
            with self.null_ref_context():  # which makes the policy the reference, if that is no model of its own
                for batch, logps in self._logps_of(inputs, self.ref_model or self.model, "reference"):
                    batch.ref_per_token_logps = logps
        self._perturbed_passes(inputs)

    def _perturbed_passes(self, inputs: list[dict[str, Any]]) -> None:
        """Run the passes that tell the mismatch check how large the rounding noise is, if it asks for them."""
        if self.parity.wants_perturbed:
            layers = layers_of(spec_of(self.template).language_model(self.model))
            with self.passes.without_dropout(), rounding_differently(layers):
                for batch, logps in self._logps_of(inputs, self.model, "perturbed"):
                    batch.perturbed_logps = logps

    def _passes_without_dropout(self, inputs: list[dict[str, Any]]) -> None:
        """Score a rollout without dropout, as vLLM does, for the mismatch check only. The loss keeps its log-probs."""
        with self.passes.without_dropout():
            self._logps_of(inputs, self.model, "policy")

    def _fresh_layout(self) -> tuple[int, int, int]:
        size, ranks = (
            min(self.args.per_device_train_batch_size, self.num_generations),
            self.template.sequence_parallel_size,
        )
        return size, self.backend.rank // ranks, self.backend.world_size // ranks

    def _check_fresh(self, samples: list[OmniSample]) -> None:
        with self.backend.phase("decode"), self.passes.collating(samples), self._template_context(self.template):
            model_inputs, batch = grpo_trainer.collate_to_grpo_micro_batch(
                samples, self.template, device=self.accelerator.device, use_logits_to_keep=True
            )
        model_inputs.pop("labels", None)
        inputs = [{"model_inputs": model_inputs, "grpo_batch": batch}]
        self._passes_without_dropout(inputs)
        self._perturbed_passes(inputs)
        self.parity.check([batch])

    def _logps_of(
        self, inputs: list[dict[str, Any]], model: torch.nn.Module, role: Role
    ) -> list[tuple[PlannedBatch, torch.Tensor]]:
        """Return each micro-batch with its log-probs under `model`, as (completions, tokens), without gradients."""
        scored = []
        with self.passes.without_gradients(model):
            for one in inputs:
                batch, rows = one["grpo_batch"], one.get("_origin_data")
                scored.append((batch, self._one_pass(role, model, one["model_inputs"], batch, origin_data=rows)[0]))
        return scored

    def _get_per_token_logps_and_entropies(
        self, model: torch.nn.Module, model_inputs: dict[str, Any], grpo_batch: GRPOBatch, **options: object
    ) -> Any:
        """Run the loss's pass. ms-swift cuts an oversized micro-batch into plain ones, which have no samples."""
        batch = grpo_batch if isinstance(grpo_batch, PlannedBatch) else PlannedBatch(**vars(grpo_batch))
        logps, entropies = self._one_pass("policy", model, model_inputs, batch, **options)
        if torch.is_grad_enabled() and not self.use_fast_infer and batch.computed_mask.any():  # else from vLLM's
            self.backend.log({ENTROPY: -logps[batch.computed_mask].mean().item()})
        return logps, entropies

    def _one_pass(
        self, role: Role, model: torch.nn.Module, inputs: dict[str, Any], batch: PlannedBatch, **options: Any
    ) -> Scores:
        """Return a micro-batch's log-probs and entropies under `model`. The mismatch check gets the policy's."""
        places = self.parity.places_to_probe(batch) if role == "policy" else None
        with self.backend.phase("forward"):
            if batch.is_planned:
                logps, entropies = self.passes.score(model, batch, role, options.get("compute_entropy", False), places)
            else:
                suppressed = self.placeholders.suppressed_in(self.accelerator.unwrap_model(model), scoring=True)
                with suppressed, self.passes.in_stocks_layout(model, inputs, batch, places):
                    logps, entropies = super()._get_per_token_logps_and_entropies(model, inputs, batch, **options)
        if role == "policy":
            self.parity.scored(batch, logps)
        return self.placeholders.masked(logps, batch.completion_mask), entropies
