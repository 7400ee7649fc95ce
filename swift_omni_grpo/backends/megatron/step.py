"""Overrides the methods of ms-swift's Megatron GRPO trainer that make up a step, in the order in which they run.

That order is weight sync, sampling, rewards, and the forward passes with their checks, which are in log_probs.py.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core.rerun_state_machine import RerunDataIterator
from swift.infer_engine import RequestConfig

from swift_omni_grpo.backends.megatron.log_probs import LogProbTrainer
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily


class OmniMegatronTrainer(LogProbTrainer):
    """ms-swift's Megatron GRPO trainer, with each phase of a step run under its guard."""

    def train_step(self, data_iterator: Iterator[Any]) -> Any:
        """Run all micro-batches and the update. ms-swift first makes a rollout, if its last one is used up."""
        backend = self.backend
        backend.begin_step()
        backend.stop_if_preempted()
        check = self.gradients.judge if backend.settings.gradient_guard else None
        with backend.phase("backward"), backend.before_update(self.parity.check_pending, check):
            return super().train_step(data_iterator)

    def _replace_data_iterator(self, data_iterator: Iterator[Any]) -> Any:
        """Return one step's micro-batches, after a look at which of them share a prompt."""
        inputs = list(super()._replace_data_iterator(data_iterator).iterable)
        self.passes.expect([one["grpo_batch"] for one in inputs])
        return RerunDataIterator(iter(inputs))

    def _generate_and_score_completions(self, rows: list[Any]) -> list[dict[str, Any]]:
        """Turn one replica's rows into its micro-batches, with their old-policy and reference log-probs."""
        self.media.expect(rows, first=0)
        with self.backend.phase("decode"), self.passes.collating():
            inputs = super()._generate_and_score_completions(rows)
            self._check_sampler()
        self.parity.check_scored([one["grpo_batch"] for one in inputs])
        return inputs

    # Sync and sample

    def _generate_completions(self, samples: list[OmniSample]) -> list[OmniSample]:
        asked = self.groups.with_readable_media(samples)
        self.media.prefetch()
        generate = super()._generate_completions  # which calls the next three methods
        with self.backend.phase("rollout"), self._taking_turns_together():
            samples = self.groups.settle(generate(asked), generate)
        self._sample_ahead(asked, samples)
        return self.groups.finish(samples)

    def _move_model_to_vllm(self) -> None:
        if self.rollouts.leaves_sync_to_stock:
            super()._move_model_to_vllm()
        else:
            self.rollouts.sync(full=self.parity.wants_full_sync)
            self._reset_vllm_cache()

    def _colocate_rollout(self, samples: list[Any], request_config: RequestConfig) -> list[Any]:
        with temporarily(self, engine=self._guarded_engine):
            return super()._colocate_rollout(samples, request_config)

    def _server_rollout(self, samples: list[Any], request_config: RequestConfig) -> list[Any]:
        stock = super()._server_rollout

        def rollout() -> list[Any]:
            with temporarily(self, vllm_client=self._guarded_engine):
                return stock(samples, request_config)

        return self.rollouts.from_server(rollout)

    @property
    def _guarded_engine(self) -> Any:
        """A stand-in for ms-swift's engine or client, whose `infer` samples through `Rollouts`."""

        def infer(infer_requests: list[Any], request_config: RequestConfig, **_: object) -> list[Any]:
            return self.rollouts.generate(infer_requests, request_config, self.placeholders.ids)

        return SimpleNamespace(infer=infer)

    # Score

    def _score_completions(self, samples: list[OmniSample]) -> torch.Tensor:
        """Return this rank's rewards, as (completions, reward functions). All ranks have equally many samples."""
        backend, stock = self.backend, super()._score_completions

        def gathered() -> torch.Tensor:
            return torch.cat(backend.gather([stock(samples).cpu()])).to(backend.device)

        return self._guarded_scores(samples, gathered).split(len(samples))[backend.rank]

    def _compute_advantages(self, samples: list[OmniSample], *args: object, **kwargs: object) -> torch.Tensor:
        advantages = super()._compute_advantages(samples, *args, **kwargs)
        for sample, advantage in zip(samples, advantages.cpu(), strict=True):
            sample.advantages = advantage
        cut = self.backend.gather([sample.is_truncated for sample in samples])
        self.backend.log({"completions/clipped_ratio": sum(cut) / len(cut)})
        self._report_on(samples, self.args.train_iters)
        return advantages

    def _log_completions_from_samples(self, samples: list[OmniSample]) -> None:
        """Also mark the zero-variance groups, since ms-swift calls this between its last resampling and its passes."""
        super()._log_completions_from_samples(samples)
        self.passes.mark_zero_variance(samples)
