"""Overrides what surrounds a step under Megatron: set-up, data loaders, checkpoints, and the end of a run."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import mpu
from swift.megatron.callbacks import MegatronCallback
from swift.megatron.trainers import rollout_mixin
from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer

from swift_omni_grpo.backends.evaluation import EvaluationScores, as_table, batches_of
from swift_omni_grpo.backends.megatron.backend import MegatronBackend
from swift_omni_grpo.backends.megatron.passes import Passes
from swift_omni_grpo.backends.megatron.weights import merged_on_export
from swift_omni_grpo.errors import MediaError, Preempted
from swift_omni_grpo.guards.gradients import GradientGuard
from swift_omni_grpo.guards.learning import SignalWatch
from swift_omni_grpo.guards.parity import Parity
from swift_omni_grpo.guards.placeholders import Placeholders
from swift_omni_grpo.media.gate import MediaGate
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rewards.scoring import Scoring
from swift_omni_grpo.rollout.client import GuardedClient
from swift_omni_grpo.rollout.groups import Groups
from swift_omni_grpo.rollout.rollouts import Rollouts
from swift_omni_grpo.rollout.sample_log import SampleLog
from swift_omni_grpo.rollout.turns import keep_turns
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.recipe import given_flags

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from swift.infer_engine import RequestConfig
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.template import Template


class GuardedTrainer(MegatronGRPOTrainer):
    """ms-swift's Megatron GRPO trainer with the features set up. `OmniMegatronTrainer` in step.py adds the step."""

    sample_cls = OmniSample
    vllm_client: Any

    def __init__(self, args: "MegatronRLHFArguments", template: "Template", **kwargs: object) -> None:
        self.backend = MegatronBackend(self, args, template)
        self.media = MediaGate(self.backend)
        self._merging = contextlib.ExitStack()
        self.evaluation: EvaluationScores | None = None
        self._validation_rows = 0
        super().__init__(args, template, **kwargs)

    def _init_rollout_engine(self) -> None:
        backend, stock = self.backend, self.vllm_client
        if self.args.vllm_mode == "server":
            if stock is not None:  # on the last rank
                self.vllm_client = GuardedClient(
                    stock, self.template, backend.device, backend.settings, backend.waiting
                )
            backend.together(lambda: self.vllm_client and self.vllm_client.attach())
        super()._init_rollout_engine()

    def train(
        self, train_dataset: "Dataset | IterableDataset", val_dataset: "Dataset | IterableDataset | None"
    ) -> None:
        backend, self.train_dataset, val_dataset = self.backend, train_dataset, as_table(val_dataset)
        self._set_up_features(val_dataset)
        if self.truncation_strategy == "delete" and val_dataset is not None:
            val_dataset = self.groups.without_unencodable(val_dataset)
        with backend.watched(self.vllm_client, self.unwrapped_models[0]):
            try:
                super().train(train_dataset, val_dataset)
            except Preempted:
                backend.save_preempted()
                self.finalize_training()

    def _set_up_features(self, val_dataset: "Dataset | None") -> None:
        """Create the features. This waits for `train`, because Megatron's trainer gets its rows only there."""
        backend, args = self.backend, self.args
        self.groups = Groups(backend, self.media)
        colocated = self.engine if self.vllm_mode == "colocate" else None
        self.rollouts = Rollouts(backend, self.groups, colocated, self.vllm_client)
        self.placeholders = Placeholders(backend, liger=False)
        self.scoring = Scoring(backend, self.reward_funcs, self.reward_func_names)
        turns = bool(self.multi_turn_scheduler or self.enable_server_multi_turn or self.use_gym_env)
        self.scoring.check_columns({"training rows": backend.dataset, "evaluation rows": val_dataset}, turns)
        self.passes = Passes(self, self.placeholders)
        # Dropout does not count: the old-policy pass has none.
        exact = backend.served_in_fp32(self.vllm_client) and self.config.params_dtype == torch.float32
        batches = args.steps_per_generation * args.num_microbatches
        whole_logits = args.context_parallel_size == 1
        self.parity = Parity(backend, self.request_config, batches, in_fp32=exact, whole_logits=whole_logits)
        self.signal = SignalWatch(self.max_completion_length)
        self.sample_log = SampleLog(backend, self.reward_func_names)
        self.gradients = GradientGuard(backend)
        if backend.settings.gradient_guard:
            self.callbacks.append(_GradientCallback(self))

    # Rows

    def _prepare_dataloader(
        self, train_dataset: "Dataset | IterableDataset", val_dataset: "Dataset | None" = None
    ) -> tuple[Any, Any]:
        """Return loaders with which an evaluation gets all validation rows, unless --eval_iters sets its batches."""
        loaders, args = super()._prepare_dataloader(train_dataset, val_dataset), self.args
        if val_dataset is None or given_flags().get("eval_iters", -1) >= 0:
            return loaders
        size, micro = args.global_batch_size // self.num_generations_eval, args.micro_batch_size
        batches = batches_of(len(val_dataset), size, size)
        args.eval_iters, self._validation_rows = len(batches), len(val_dataset)
        # By replicas, which is the order in which their rewards are gathered.
        mine = (torch.tensor(batch).chunk(args.data_parallel_size)[mpu.get_data_parallel_rank()] for batch in batches)
        sampler = [part.tolist() for share in mine for part in share.split(micro)]
        return loaders[0], self._create_dataloader(val_dataset, sampler)

    def evaluate(self, val_data_iterator: Iterator[Any]) -> Any:
        if self._validation_rows:
            self.evaluation = EvaluationScores(self._validation_rows, self.num_generations_eval)
        return super().evaluate(val_data_iterator)

    def _create_dataloader(self, dataset: "Dataset | IterableDataset", batch_sampler: Any) -> Any:
        if dataset is self.train_dataset:
            batch_sampler = self.media.watch(batch_sampler, self.get_num_iters_per_step(), repeats=1)
        return super()._create_dataloader(dataset, batch_sampler)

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

        def encode(row: dict[str, Any], template: "Template" = self.template) -> None:
            with contextlib.suppress(MediaError):  # quarantined next, by name
                template.encode(row)

        with temporarily(self, template=SimpleNamespace(encode=encode)):
            return super().resample_encode_failed_inputs(inputs, max_resample_rounds)

    def _dynamic_sampling(self, samples: list[OmniSample], scores: torch.Tensor) -> Any:
        """Resample only in training: ms-swift would replace an evaluation's zero-variance groups with training rows."""
        return super()._dynamic_sampling(samples, scores) if self.backend.training else (samples, scores)

    # Several turns

    def _taking_turns_together(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which all ranks end a multi-turn rollout together.

        ms-swift lets each replica end its turns alone, while the others still wait for all ranks.
        """
        stock, together = rollout_mixin.run_multi_turn, {"gather_fn": self.backend.gather}
        return temporarily(rollout_mixin, run_multi_turn=lambda **options: keep_turns(stock, **options | together))

    def _rollout_requests(self, requests: list[Any], request_config: "RequestConfig") -> list[Any]:
        outputs = super()._rollout_requests(requests, request_config)
        self.rollouts.require_all(requests, outputs)
        return outputs

    # Logs and checkpoints

    def on_log(self, logs: dict[str, Any], prefix: str = "") -> None:
        backend = self.backend
        steps, times = backend.take_times()
        if steps and backend.training:
            backend.log(self.passes.take_metrics(steps) | times)
        if self.evaluation and not backend.training:
            backend.log(self.evaluation.metrics(self.reward_func_names, self.reward_weights, self.scale_rewards))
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
        backend, folder = self.backend, self.backend.checkpoint_folder
        with backend.watchdog.phase("save", folder):
            super().save_checkpoint()
            for saved in (folder, Path(f"{folder}-merged")):
                if backend.rank == 0 and saved.is_dir():
                    backend.finish_checkpoint(saved)
            self.gradients.saved(folder, backend.settings.gradient_guard and backend.rank == 0)
            torch.distributed.barrier()  # so that the other ranks wait under the deadline of a save
        backend.resumable_step = None if self.args.no_save_optim or self.args.no_save_rng else backend.step


class _GradientCallback(MegatronCallback):
    """Tells the gradient guard of a resume and of each step's end.

    It runs after ms-swift's own callbacks, which count the step's samples, because the guard may save a checkpoint.
    """

    def on_train_begin(self) -> None:
        if checkpoint := self.trainer.backend.resumed_from:
            self.trainer.gradients.resume(Path(checkpoint))

    def on_step_end(self) -> None:
        self.trainer.gradients.step_ended()
