"""Overrides the methods of ms-swift's GRPO trainer that make up a step, in the order in which they run.

That order is weight sync, sampling, rewards, and the forward passes with their checks. The mathematics is ms-swift's.
"""

import contextlib
import functools
from collections import Counter, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from swift.rlhf_trainers.utils import profiling_context, profiling_decorator

from swift_omni_grpo.backends.transformers.passes import Scores
from swift_omni_grpo.backends.transformers.planning import UNWANTED, PlannedBatch
from swift_omni_grpo.backends.transformers.trainer import GuardedTrainer
from swift_omni_grpo.guards.learning import ENTROPY, watch_rewards
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.rows import media_of

if TYPE_CHECKING:
    from swift.infer_engine import RequestConfig
    from swift.rl_core.data import GRPOBatch


class OmniGRPOTrainer(GuardedTrainer):
    """ms-swift's GRPO trainer, with each phase of a step run under its guard."""

    def training_step(
        self, model: torch.nn.Module, inputs: list[Any], num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Run one micro-batch forward and backward. ms-swift first makes a rollout, if its last one is used up."""
        self.backend.begin_step()
        self.backend.stop_if_preempted()
        self.backend.weights.note_trainable()
        guarded, place = self.settings.gradient_guard, self._step
        judged = self.backend.before_update(self.gradients.judge) if guarded else contextlib.nullcontext()
        with self.backend.phase("backward"), judged:
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.passes.end_micro_step()
        if guarded:
            self.gradients.passed(loss, self._buffered_inputs[place % len(self._buffered_inputs)]["grpo_batch"].samples)
        return loss

    @profiling_decorator
    def _generate_and_score_completions(self, rows: list[Any]) -> list[dict[str, Any]]:
        """Turn data set rows into micro-batches with their advantages, through ms-swift's five stages."""
        self.media.expect(rows, first=self.backend.rank * len(rows))
        samples = self._rollout_samples(rows)
        samples = self._score_completions(samples)
        with self.backend.phase("decode"), self.passes.collating(samples):
            inputs = self._prepare_batch_inputs(samples)  # with the old-policy and reference passes
        if self.parity.wants_perturbed:
            self._perturbed_passes(inputs)
        if self.use_fast_infer:
            again = functools.partial(self._passes_without_dropout, inputs)
            self.parity.check([one["grpo_batch"] for one in inputs], again if self.has_noise else None)
        self._postprocess_batch(samples, inputs)
        self._log_rollout(samples)
        self._report_on(samples)
        return inputs

    # Sync and sample

    def _generate_completions(self, samples: list[OmniSample]) -> list[OmniSample]:
        with self.backend.phase("decode"):
            samples = self.groups.with_readable_media(samples)
        self.media.prefetch()
        suppressed = contextlib.nullcontext() if self.use_fast_infer else self.placeholders.suppressed_in(self.model)
        with self.backend.phase("rollout"), suppressed:
            samples = super()._generate_completions(samples)  # which calls the next two methods
        return self.groups.finish(samples)

    def _move_model_to_vllm(self, skip_async_check: bool = False) -> None:
        if self.args.async_generate and not skip_async_check:
            self._wait_queue()
        if self.rollouts.leaves_sync_to_stock:
            super()._move_model_to_vllm(skip_async_check=True)
        else:
            self.rollouts.sync(full=self.parity.wants_full_sync)

    def _engine_infer(
        self, infer_requests: list[Any], request_config: "RequestConfig | None" = None, **options: object
    ) -> list[Any]:
        if not self.use_fast_infer:
            return super()._engine_infer(infer_requests, request_config, **options)
        with profiling_context(self, "generate"), self._disable_sp_context():
            return self.rollouts.generate(infer_requests, request_config, self.placeholders.ids)

    # Score

    def _compute_rewards_per_func(self, samples: list[OmniSample]) -> torch.Tensor:
        stock = super()._compute_rewards_per_func

        def with_rewards(guarded: list[Any]) -> torch.Tensor:
            with temporarily(self, reward_funcs=guarded):
                return stock(samples)

        with self.backend.phase("reward"):
            return self.scoring.score(samples, with_rewards)

    # Passes: the old policy's, the reference's, and the one that trains

    def _get_per_token_logps_and_entropies(
        self, model: torch.nn.Module, model_inputs: dict[str, Any], grpo_batch: "GRPOBatch", **options: object
    ) -> Any:
        batch = PlannedBatch.of(grpo_batch)
        if batch.old_per_token_logps is UNWANTED:
            return None, None
        logps, entropies = self._one_pass(model, model_inputs, batch, self.parity.places_to_probe(batch), **options)
        self.parity.scored(batch, logps)
        if torch.is_grad_enabled() and not self.use_fast_infer and batch.computed_mask.any():  # else from vLLM's
            self.backend.log({ENTROPY: -logps[batch.computed_mask].mean().item()})
        return self.placeholders.tidy(logps, batch.completion_mask), entropies

    def _one_pass(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        batch: PlannedBatch,
        places: torch.Tensor | None,
        **options: Any,
    ) -> Scores:
        with self.backend.phase("forward"):
            if batch.is_planned:
                return self.passes.score(model, batch, options.get("compute_entropy", False), places)
            suppressed = self.placeholders.suppressed_in(self.accelerator.unwrap_model(model), scoring=True)
            with suppressed, self.passes.in_stocks_layout(model, inputs, batch, places):
                return super()._get_per_token_logps_and_entropies(model, inputs, batch, **options)

    def _perturbed_passes(self, inputs: list[dict[str, Any]]) -> None:
        """Run the policy again with perturbed rounding, which tells the mismatch check how large the noise is."""
        with self.passes.perturbed():
            for one in inputs:
                batch, rows = one["grpo_batch"], one.get("_origin_data")
                batch.perturbed_logps = self._one_pass(self.model, one["model_inputs"], batch, None, origin_data=rows)[
                    0
                ]

    def _passes_without_dropout(self, inputs: list[dict[str, Any]]) -> None:
        """Score a rollout without dropout, as vLLM does, only to measure the train-inference mismatch.

        The loss keeps ms-swift's old-policy pass.
        """
        with self.passes.without_dropout():
            for one in inputs:
                batch, rows = one["grpo_batch"], one.get("_origin_data")
                self._get_per_token_logps_and_entropies(self.model, one["model_inputs"], batch, origin_data=rows)

    @contextlib.contextmanager
    def null_ref_context(self) -> Iterator[None]:
        with super().null_ref_context(), self.passes.as_reference():
            yield

    # Report

    def _report_on(self, samples: list[OmniSample]) -> None:
        """Log a rollout's warnings, metrics and sample group, from what ms-swift has just gathered and logged."""
        backend, logged, scores = self.backend, self._metrics["train"], self._rewards_per_func.tolist()
        if backend.training:
            cut = backend.gather([bool(sample.is_truncated) for sample in samples])
            backend.warn("cut_off", self.signal.cut_off(cut, scores))
        elif self.evaluation and backend.whole_groups:
            self.evaluation.add(self._rewards_per_func)
        if backend.training and self.reward_func_names:  # a teacher alone gives no rewards
            watch_rewards(backend, self.signal, logged, samples)
        backend.log(self.media.take_metrics(self.vllm_client.take_counts() if self.vllm_client else Counter()))
        column = self._logs.setdefault("media", deque(maxlen=self.args.generation_batch_size))
        column.extend(backend.gather([media_of(sample.as_row()) for sample in samples]))
        texts, advantages = (list(self._logs[name])[-len(scores) :] for name in ("completion", "advantages"))
        if samples:  # a scheduler may leave a rank without any
            self.sample_log.keep(samples[0], zip(texts, scores, advantages, strict=False), self.state.max_steps)
