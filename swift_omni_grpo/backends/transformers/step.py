"""Overrides the methods of ms-swift's GRPO trainer that make up a step, in the order in which they run.

That order is weight sync, sampling, rewards, and the forward passes with their checks. The mathematics is ms-swift's.
"""

import contextlib
import functools
from collections import deque
from typing import Any

import torch
from swift.infer_engine import RequestConfig
from swift.rlhf_trainers.utils import profiling_context, profiling_decorator

from swift_omni_grpo.backends.planning import Planner
from swift_omni_grpo.backends.transformers.log_probs import LogProbTrainer
from swift_omni_grpo.backends.transformers.overlap.rollout import OverlappedRollout
from swift_omni_grpo.backends.transformers.overlap.step import OverlappedStep
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.rows import media_of


class OmniGRPOTrainer(LogProbTrainer):
    """ms-swift's GRPO trainer, with each phase of a step run under its guard."""

    _rewards_per_func: torch.Tensor
    _overlapped: OverlappedStep | None = None  # the current step, if its passes overlap with its rollout

    def training_step(
        self, model: torch.nn.Module, inputs: list[Any], num_items_in_batch: torch.Tensor | int | None = None
    ) -> torch.Tensor:
        """Run one micro-batch forward and backward. ms-swift first makes a rollout, if its last one is used up."""
        self.backend.begin_step()
        self.backend.stop_if_preempted()
        self.backend.weights.note_trainable()
        place = self._step % (self._per_rollout // self.num_iterations)
        with self.backend.phase("backward"), self.backend.before_update(self._finish_gradient):
            loss = super().training_step(model, inputs, num_items_in_batch)
        self.passes.end_micro_step()
        if self.backend.settings.gradient_guard:
            self.gradients.passed(loss, self._buffered_inputs[place]["grpo_batch"].samples)
        return self._overlapped.loss_to_log(loss) if self._overlapped else loss

    def _finish_gradient(self) -> None:
        if self._overlapped and self._overlapped.loss_scale != 1:
            self.backend.scale_gradients(self._overlapped.loss_scale)
        if self.backend.settings.gradient_guard:
            self.gradients.judge()

    def _prepare_inputs(self, rows: list[Any]) -> Any:
        """Return the next micro-batch. If the passes overlap with the rollout, it is one of the first to arrive."""
        if not (self.overlap.passes and self.backend.training):
            return super()._prepare_inputs(rows)
        place = self._step % self._per_rollout
        if self._overlapped is None or place == 0:
            self._overlapped = OverlappedStep(self, self._start_rollout(rows))
            self._buffered_inputs = self._overlapped.inputs
        return self._overlapped.micro_batch(place)

    @profiling_decorator
    def _generate_and_score_completions(self, rows: list[Any]) -> list[dict[str, Any]]:
        """Turn data set rows into micro-batches that are ready for the loss, through ms-swift's own stages."""
        if self.overlap.rewards and self.backend.training:
            rollout = self._start_rollout(rows)
            scores = rollout.conclude()
            scored = rollout.samples, scores
            samples, self._rewards_per_func = self._dynamic_sampling(*scored) if self.dynamic_sample else scored
        else:
            self.media.expect(rows, first=self.backend.rank * len(rows))
            samples = self._score_completions(self._rollout_samples(rows))
        inputs = self._collate_and_score(samples)
        self._check_and_report(samples, inputs)
        return inputs

    def _start_rollout(self, rows: list[Any]) -> OverlappedRollout:
        self.media.expect(rows, first=self.backend.rank * len(rows))
        return OverlappedRollout(self, rows, self.overlap.unit)

    def _collate_and_score(
        self, samples: list[OmniSample], planner: Planner | None = None, *, keep_one: bool = True
    ) -> list[dict[str, Any]]:
        """Return the samples' micro-batches, with their old-policy and reference log-probs."""
        with self.backend.phase("decode"), self.passes.collating(samples, planner, keep_one=keep_one) as allowed:
            inputs = self._prepare_batch_inputs(samples)
        self._passes_before_training(inputs, skip_old_pass="old_pass" in allowed)
        return inputs

    def _check_and_report(self, samples: list[OmniSample], inputs: list[dict[str, Any]]) -> None:
        """Check a whole rollout against vLLM, give it its advantages, and log it."""
        self._check_sampler()
        if self.use_fast_infer:
            again = functools.partial(self._passes_without_dropout, inputs)
            self.parity.check([one["grpo_batch"] for one in inputs], again if self.has_noise else None)
        self._postprocess_batch(samples, inputs)
        self._log_rollout(samples)
        self._report_on(samples, self.state.max_steps)

    # Sync and sample

    def _generate_completions(self, samples: list[OmniSample]) -> list[OmniSample]:
        with self.backend.phase("decode"):
            asked = self.groups.with_readable_media(samples)
        self.media.prefetch()
        suppressed = contextlib.nullcontext() if self.use_fast_infer else self.placeholders.suppressed_in(self.model)
        with self.backend.phase("rollout"), suppressed:
            samples = super()._generate_completions(asked)  # which calls the next two methods
        self._sample_ahead(asked, samples)
        return self.groups.finish(samples)

    def _move_model_to_vllm(self, **options: bool) -> None:
        if self.rollouts.leaves_sync_to_stock:
            super()._move_model_to_vllm(**options)
        else:
            self.rollouts.sync(full=self.parity.wants_full_sync)

    def _engine_infer(
        self, infer_requests: list[Any], request_config: RequestConfig | None = None, **options: object
    ) -> list[Any]:
        if not self.use_fast_infer:
            return super()._engine_infer(infer_requests, request_config, **options)
        with profiling_context(self, "generate"), self._disable_sp_context():
            return self.rollouts.generate(infer_requests, request_config, self.placeholders.ids)

    # Score

    def _compute_rewards_per_func(self, samples: list[OmniSample]) -> torch.Tensor:
        return self._guarded_scores(samples, functools.partial(super()._compute_rewards_per_func, samples))

    # Collate. log_probs.py has the passes

    def split_by_mini_batches(self, samples: list[OmniSample]) -> list[list[OmniSample]]:
        if not (self.overlap.passes and self.backend.training):
            return super().split_by_mini_batches(samples)
        return self._split_data_by_steps(samples, len(samples) // self.args.per_device_train_batch_size)  # of a part

    def _prepare_batch_inputs(self, samples: list[OmniSample]) -> list[dict[str, Any]]:
        """Encode and collate the samples, without the old-policy and reference passes that ms-swift runs meanwhile.

        It would alternate the two, whereas one model's passes can share a prefix KV cache if they follow each other.
        """
        with temporarily(self, _get_per_token_logps_and_entropies=lambda *_, **__: (None, None)):
            return super()._prepare_batch_inputs(samples)

    # Report

    def _log_rollout(self, samples: list[OmniSample]) -> None:
        super()._log_rollout(samples)
        column = self._logs.setdefault("media", deque(maxlen=self.args.generation_batch_size))
        column.extend(self.backend.gather([media_of(sample.as_row()) for sample in samples]))
