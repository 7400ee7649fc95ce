"""Overrides what surrounds a step under Megatron: set-up, data loaders, checkpoints, and the end of a run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from mcore_bridge.model import get_mcore_model_type, get_model_meta
from megatron.core import mpu
from swift.infer_engine import RequestConfig
from swift.megatron.arguments import MegatronRLHFArguments
from swift.megatron.callbacks import MegatronCallback
from swift.megatron.trainers import rollout_mixin
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
from swift.rl_core.resample import resample_encode_failed_inputs
from swift.template import Template

from swift_omni_grpo.backends.asynchronous import AsyncMixin
from swift_omni_grpo.backends.evaluation import EvaluationScores, as_table, batches_of
from swift_omni_grpo.backends.megatron.backend import MegatronBackend
from swift_omni_grpo.backends.megatron.passes import Passes
from swift_omni_grpo.backends.megatron.weights import merged_on_export
from swift_omni_grpo.errors import MediaError, Preempted
from swift_omni_grpo.guards.placeholders import Placeholders
from swift_omni_grpo.media.gate import MediaGate
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.peekable import Peekable
from swift_omni_grpo.utils.recipe import given_flags


class GuardedTrainer(AsyncMixin, MegatronGRPOTrainer):
    """ms-swift's Megatron GRPO trainer with the features set up. `OmniMegatronTrainer` in step.py adds the step."""

    backend: MegatronBackend

    def __init__(self, args: MegatronRLHFArguments, template: Template, **kwargs: object) -> None:
        self.backend = MegatronBackend(self, args, template)
        self.media = MediaGate(self.backend)
        self._merging = contextlib.ExitStack()
        self._loader = Peekable(iter(()))
        super().__init__(args, template, **kwargs)

    def _init_rollout_engine(self) -> None:
        self._guard_client()
        super()._init_rollout_engine()

    def _load_teacher_model(self) -> None:
        """Build a multimodal student's teacher from its own family's classes. ms-swift would take the student's."""
        args, meta = self.args, self.args.megatron_model_meta
        differs = args.teacher_model and args.teacher_model_type not in (None, args.model_type)
        if differs and args.model_meta.is_multimodal and args.bridge_backend == "mcore-bridge":
            meta = get_model_meta(get_mcore_model_type(args.teacher_model_type))
        with temporarily(args, megatron_model_meta=meta):
            super()._load_teacher_model()

    def train(self, train_dataset: Dataset | IterableDataset, val_dataset: Dataset | IterableDataset | None) -> None:
        """Set the features up, since Megatron's trainer gets its rows only here, and train under the watchdog."""
        backend, args, self.train_dataset, val_dataset = self.backend, self.args, train_dataset, as_table(val_dataset)
        batches, fp32 = args.steps_per_generation * args.num_microbatches, self.config.params_dtype == torch.float32
        self._set_up_features(val_dataset, batches, fp32=fp32, whole_logits=args.context_parallel_size == 1)
        self.placeholders = Placeholders(backend, liger=False)
        self.passes = Passes(self)
        if backend.settings.gradient_guard:
            self.callbacks.append(_GradientCallback(self))
        if self.truncation_strategy == "delete" and val_dataset is not None:
            val_dataset = self.groups.without_unencodable(val_dataset)
        with backend.watched(self.vllm_client, self.unwrapped_models[0]):
            try:
                super().train(train_dataset, val_dataset)
            except Preempted:
                backend.save_preempted()
                self.finalize_training()

    # Rows

    def _prepare_dataloader(
        self, train_dataset: Dataset | IterableDataset, val_dataset: Dataset | None = None
    ) -> tuple[Any, Any]:
        """Return loaders with which an evaluation gets all validation rows, unless --eval_iters sets its batches."""
        loaders, args = super()._prepare_dataloader(train_dataset, val_dataset), self.args
        if val_dataset is None or given_flags().get("eval_iters", -1) >= 0:
            return loaders
        size, micro = args.global_batch_size // self.num_generations_eval, args.micro_batch_size
        batches = batches_of(len(val_dataset), size, size)
        args.eval_iters, self.evaluation = len(batches), EvaluationScores(len(val_dataset), self.num_generations_eval)
        # By replicas, which is the order in which their rewards are gathered.
        mine = (torch.tensor(batch).chunk(args.data_parallel_size)[mpu.get_data_parallel_rank()] for batch in batches)
        sampler = [part.tolist() for share in mine for part in share.split(micro)]
        return loaders[0], self._create_dataloader(val_dataset, sampler)

    def _create_dataloader(self, dataset: Dataset | IterableDataset, batch_sampler: Any) -> Any:
        if dataset is self.train_dataset:
            batch_sampler = self.media.watch(batch_sampler, self.get_num_iters_per_step(), repeats=1)
        return super()._create_dataloader(dataset, batch_sampler)

    def _build_rollout_buffer(self, data_iterator: Iterator[Any]) -> Any:
        if self.backend.training and self._loader.source is not data_iterator:
            self._loader = Peekable(data_iterator)
        return super()._build_rollout_buffer(self._loader if self.backend.training else data_iterator)

    def _next_samples(self) -> list[OmniSample]:
        args, planned = self.args, self.args.train_iters
        if self.backend.step + self.steps_per_generation >= planned:
            return []
        rows = [row for batch in self._loader.peek(self.get_num_iters_per_step()) for row in batch]
        if args.train_iters != planned:  # the loader ends the run at the step that reads past its last epoch
            args.train_iters += self.steps_per_generation
        return self.get_local_rollout_batch(self.to_samples(rows))

    def get_local_rollout_batch(self, batch: list[OmniSample]) -> list[OmniSample]:
        """Return this rank's samples, reassigned so that a group's samples lie on consecutive ranks.

        ms-swift forms groups in the order of the ranks, in which the stages of several pipelines alternate.
        """
        backend, samples = self.backend, super().get_local_rollout_batch(batch)
        pipelines = self.args.data_parallel_size > 1 and self.args.pipeline_model_parallel_size > 1
        if not (pipelines and (len(samples) % backend.group_size or not backend.training)):
            return samples
        shares = sorted(backend.gather([(mpu.get_data_parallel_rank(), backend.rank, samples)]))
        return shares[backend.rank][2]

    def resample_encode_failed_inputs(self, inputs: list[Any], max_resample_rounds: int = 10) -> list[Any]:
        """Replace the rows that cannot be encoded, for --truncation_strategy delete.

        The rows are not yet repeated, so groups stay whole.
        """

        def encode(row: dict[str, Any]) -> None:
            with contextlib.suppress(MediaError):  # quarantined next, by name
                self.template.encode(row)

        template = SimpleNamespace(encode=encode)
        return resample_encode_failed_inputs(template, self.resample_data_iterator, inputs, max_resample_rounds)

    def _dynamic_sampling(self, samples: list[OmniSample], scores: torch.Tensor) -> Any:
        """Resample only in training: ms-swift would replace an evaluation's zero-variance groups with training rows."""
        return super()._dynamic_sampling(samples, scores) if self.backend.training else (samples, scores)

    # Several turns

    def _taking_turns_together(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which all ranks end a multi-turn rollout together.

        ms-swift lets each replica end its turns alone, while the others still wait for all ranks.
        """
        stock, together = rollout_mixin.run_multi_turn, {"gather_fn": self.backend.gather}
        return temporarily(rollout_mixin, run_multi_turn=lambda **given: self._later_turns(stock, **given | together))

    def _rollout_requests(self, requests: list[Any], request_config: RequestConfig) -> list[Any]:
        outputs = super()._rollout_requests(requests, request_config)
        if not self._runs_tools:
            self.rollouts.require_all(requests, outputs)
        return outputs

    # Logs and checkpoints

    def on_log(self, logs: dict[str, Any], prefix: str = "") -> None:
        backend = self.backend
        backend.log_steps(self.passes.take_metrics)
        if self.evaluation and not backend.training:
            backend.log(self.evaluation.take_metrics(self.reward_func_names, self.reward_weights, self.scale_rewards))
        logs.update(backend.take_metrics())
        super().on_log(logs, prefix)

    def merge_lora_adapters(self) -> None:
        """Make exports read merged copies of the adapted layers, until `unmerge_lora_adapters`.

        ms-swift merges in place and subtracts again, which in bf16 does not give the base weights back.
        """
        self._merging.enter_context(merged_on_export(self.bridge, self.unwrapped_models))

    def unmerge_lora_adapters(self) -> None:
        self._merging.close()

    def _load_checkpoint(self) -> None:
        """Load the optimizer's and the RNG's state even under --no_save_optim and --no_save_rng.

        ms-swift also takes these flags to say what a checkpoint holds, but one saved on pre-emption holds both.
        """
        # In fp32 Megatron's optimizer writes to views of the parameters, which autograd would refuse.
        with temporarily(self.args, no_save_optim=False, no_save_rng=False), torch.no_grad():
            super()._load_checkpoint()

    def save_checkpoint(self) -> None:
        writes, merged = self.backend.rank == 0, Path(f"{self.backend.checkpoint_folder}-merged")
        with self._saving(writes=writes, resumable=not (self.args.no_save_optim or self.args.no_save_rng)):
            super().save_checkpoint()
            if writes and merged.is_dir():
                self.backend.finish_checkpoint(merged)


class _GradientCallback(MegatronCallback):
    """Tells the gradient guard of each step's end.

    It runs after ms-swift's own callbacks, which count the step's samples, because the guard may save a checkpoint.
    """

    def on_step_end(self) -> None:
        self.trainer.gradients.step_ended()
