"""Overrides the methods of ms-swift's Megatron GRPO trainer that make up a step, in the order in which they run.

That order is weight sync, sampling, rewards, and the forward passes with their checks.
"""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import mpu
from megatron.core.transformer.transformer_block import TransformerBlock
from swift.infer_engine import RequestConfig
from swift.megatron.trainers import grpo_trainer
from swift.megatron.utils import get_padding_to

from swift_omni_grpo.backends.megatron.trainer import GuardedTrainer
from swift_omni_grpo.guards.perturbation import layers_of, rounding_differently
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily


class OmniMegatronTrainer(GuardedTrainer):
    """ms-swift's Megatron GRPO trainer, with each phase of a step run under its guard."""

    def train_step(self, data_iterator: Iterator[Any]) -> Any:
        """Run all micro-batches and the update. ms-swift first makes a rollout, if its last one is used up."""
        backend = self.backend
        backend.begin_step()
        backend.stop_if_preempted()
        check = self.gradients.judge if backend.settings.gradient_guard else None
        with backend.phase("backward"), backend.before_update(check):
            return super().train_step(data_iterator)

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

    # Passes: the old policy's, the reference's, and the one that trains

    def _maybe_compute_logps(self, inputs: dict[str, Any], **options: object) -> dict[str, Any]:
        batch, stock = inputs["grpo_batch"], self.compute_per_token_logps
        places = self.parity.places_to_probe(batch)

        def one_pass(model: torch.nn.Module, *args: object, **kwargs: object) -> Any:
            with self.passes.running(model, batch), self.passes.probing(model, batch, inputs["labels"], places):
                return stock(model, *args, **kwargs)

        with self.backend.phase("forward"), temporarily(self, compute_per_token_logps=one_pass):
            if self.parity.wants_perturbed:
                modules = (module for model in self.unwrapped_models for module in model.modules())
                decoders = [module for module in modules if isinstance(module, TransformerBlock)]
                with rounding_differently(layer for decoder in decoders for layer in layers_of(decoder)):
                    super()._maybe_compute_logps(dict(inputs), **options)
                batch.perturbed_logps = batch.old_per_token_logps
            inputs = super()._maybe_compute_logps(inputs, **options)  # the policy's pass comes last
        self.parity.scored(batch, batch.old_per_token_logps)
        return inputs

    def _fresh_layout(self) -> tuple[int, int, int]:
        return self.micro_batch_size, mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()

    def _check_fresh(self, samples: list[OmniSample]) -> None:
        options = {"padding_to": get_padding_to(self.args), "router_replay_mode": self.args.router_replay_mode}
        with self._template_context(self.template), temporarily(self, beta=0):  # no reference pass
            inputs, batch = grpo_trainer.collate_to_grpo_micro_batch(
                samples, self.template, device=self.device, **options
            )
            self._maybe_compute_logps(inputs | {"grpo_batch": batch})
        self.parity.check_scored([batch])

    def forward_step(self, data_iterator: Iterator[Any], model: torch.nn.Module) -> Any:
        inputs = next(data_iterator)
        in_step = self.args.pipeline_model_parallel_size == 1  # a pipeline's stages take turns
        with self.backend.watchdog.phase("forward", together=in_step), self.passes.running(model, inputs["grpo_batch"]):
            return super().forward_step(iter([inputs]), model)

    def loss_func(self, output_tensor: torch.Tensor, data: dict[str, Any]) -> Any:
        loss, metrics = super().loss_func(output_tensor, data)
        if self.backend.training and self.backend.settings.gradient_guard:
            self.gradients.passed(loss.detach().clone(), data["grpo_batch"].samples)
        return loss, metrics
