"""Overrides what surrounds a step: set-up, data loaders, failed rollouts, checkpoints, and the end of a run."""

import functools
import math
from collections.abc import Iterator, Sized
from typing import Any

import torch
from datasets import Dataset
from swift.infer_engine import RequestConfig
from swift.rlhf_trainers import GRPOTrainer, rollout_mixin
from torch.utils.data import DataLoader
from transformers import TrainerCallback
from transformers.trainer_utils import TrainOutput

from swift_omni_grpo.backends.asynchronous import AsyncMixin
from swift_omni_grpo.backends.evaluation import EvaluationScores, as_table, batches_of
from swift_omni_grpo.backends.transformers.backend import TransformersBackend
from swift_omni_grpo.backends.transformers.overlap.rules import overlap_of
from swift_omni_grpo.backends.transformers.passes import Passes
from swift_omni_grpo.backends.transformers.resumption import ResumeCallback
from swift_omni_grpo.compute.towers import has_dropout
from swift_omni_grpo.errors import Preempted
from swift_omni_grpo.guards.gradients import GradientGuard
from swift_omni_grpo.guards.placeholders import Placeholders
from swift_omni_grpo.media.gate import MediaGate
from swift_omni_grpo.models import spec_of
from swift_omni_grpo.patches.sharding import zero3_trace_before_generation
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.rollout.stream import GroupedStream
from swift_omni_grpo.utils.overrides import temporarily
from swift_omni_grpo.utils.peekable import Peekable
from swift_omni_grpo.utils.upstream import logger


class GuardedTrainer(AsyncMixin, GRPOTrainer):
    """ms-swift's GRPO trainer with the features set up. `OmniGRPOTrainer` in step.py adds the step itself."""

    backend: TransformersBackend
    eval_dataset: Any
    control: Any

    def __init__(self, *args: object, **kwargs: Any) -> None:
        self.backend = backend = TransformersBackend(self, kwargs["args"], kwargs["template"])
        self.media, self._resume = MediaGate(backend), ResumeCallback(self)
        self._loader = Peekable(iter(()))
        self._batches: dict[int, list[Any]] = {}  # by micro-step: this step's rows, and those of the next rollout
        with temporarily(kwargs["args"], enable_jit_checkpoint=False, async_generate=False):  # the plugin does both
            super().__init__(*args, **kwargs | {"eval_dataset": as_table(kwargs.get("eval_dataset"))})
        self.add_callback(self._resume)
        self.passes = Passes(self)
        liger = self.args.use_liger_kernel and "logits" not in self.passes.allowed
        self.placeholders = Placeholders(backend, liger=liger)
        whole_logits, batches = self.template.sequence_parallel_size == 1, self.args.steps_per_generation
        half = self.args.bf16 or self.args.fp16 or self.model.model_info.torch_dtype != torch.float32
        self._set_up_features(self.eval_dataset, batches, fp32=not half, whole_logits=whole_logits)
        self.has_noise = bool(has_dropout(spec_of(self.model).core(self.model)) or self.args.neftune_noise_alpha)
        if backend.settings.gradient_guard:
            self.add_callback(_GradientCallback(backend, self.gradients))
        if self.template.truncation_strategy == "raise" and self.eval_dataset is not None:  # the flag's "delete"
            self.eval_dataset = self.groups.without_unencodable(self.eval_dataset)
        if self.is_deepspeed_enabled and not self.use_fast_infer:
            zero3_trace_before_generation()
        self.overlap = overlap_of(self)
        backend.overlap = str(self.overlap)
        if self.args.use_vllm and self.vllm_mode == "server":
            logger.info(backend.overlap)

    def _prepare_vllm(self) -> None:
        self._guard_client()
        super()._prepare_vllm()

    # Rows

    def _get_train_sampler(self, *args: object, **kwargs: object) -> Any:
        sampler = self._resume.sampler = super()._get_train_sampler(*args, **kwargs)
        return self.media.watch(sampler, sampler.batch_size * sampler.mini_repeat_count, sampler.repeat_count)

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, Sized):
            return super().get_train_dataloader()
        args, group = self.args, self.num_generations
        stream = GroupedStream(self.train_dataset, args.generation_batch_size // group, group, self._per_rollout)
        size = args.per_device_train_batch_size * args.steps_per_generation
        # In this process: workers would take turns, and so part the batches of one rollout.
        return self.accelerator.prepare(DataLoader(stream, size, collate_fn=self.data_collator))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: object, **kwargs: object) -> Any:
        """Return one step's batches. With --async_generate, also read on to the next rollout, if this epoch has one."""
        if not self.backend.is_async:
            return super().get_batch_samples(epoch_iterator, *args, **kwargs)
        if self._loader.source is not epoch_iterator:
            self._loader = Peekable(epoch_iterator)
        batches, count = super().get_batch_samples(self._loader, *args, **kwargs)
        left = (self.state.max_steps - self.backend.step - 1) * self.args.gradient_accumulation_steps
        self._batches = dict(
            enumerate([*batches, *self._loader.peek(min(self._per_rollout, max(left, 0)))], self._step)
        )
        return batches, count

    def _next_samples(self) -> list[OmniSample]:
        return self.to_samples(self._batches.get((self._step // self._per_rollout + 1) * self._per_rollout, []))

    @property
    def _per_rollout(self) -> int:
        """Return how many micro-steps one rollout serves."""
        return self.num_iterations * self.args.steps_per_generation * self.template.sequence_parallel_size

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> Any:
        """Return a loader of all rows in order. The last batch is the smallest that gives each rank an equal share."""
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset or self.eval_dataset
        group, ranks = self.num_generations_eval, self.args.world_size
        size, unit = self.args.per_device_eval_batch_size * ranks // group, ranks // math.gcd(ranks, group)
        batches = (torch.tensor(batch).repeat_interleave(group) for batch in batches_of(len(rows), size, unit))
        mine = [batch.chunk(ranks)[self.args.process_index].tolist() for batch in batches]
        return DataLoader(rows, batch_sampler=mine, collate_fn=self.data_collator)

    def evaluation_loop(self, dataloader: Any, *args: object, **kwargs: object) -> Any:
        self.evaluation = EvaluationScores(len(dataloader.dataset), self.num_generations_eval)
        with temporarily(self.args, async_generate=False):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        metrics = self.evaluation.take_metrics(self.reward_func_names, self.reward_weights, self.scale_rewards)
        self._metrics["eval"].update({name: [value] for name, value in metrics.items()})
        return output

    # A rollout that fails, in any of the places where ms-swift makes one

    def _infer_single_or_multi_turn(self, samples: list[OmniSample], request_config: RequestConfig) -> list[OmniSample]:
        samples = super()._infer_single_or_multi_turn(samples, request_config)
        if not self.use_fast_infer or self._turns_prevent_replacement:
            return samples
        return self._with_failures_settled(samples)

    def _with_failures_settled(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Return a rollout's samples, with those that failed sampled again or replaced. Collective."""
        generate = functools.partial(super()._infer_single_or_multi_turn, request_config=self.request_config)
        return self.groups.settle(samples, generate)

    def _colocate_multi_turn_infer(self, *args: object, **kwargs: object) -> list[OmniSample]:
        later_turns = functools.partial(self._later_turns, rollout_mixin.run_multi_turn)
        with temporarily(rollout_mixin, run_multi_turn=later_turns):
            return super()._colocate_multi_turn_infer(*args, **kwargs)

    @property
    def _turns_prevent_replacement(self) -> bool:
        schedules = self.multi_turn_scheduler and not (self.enable_server_multi_turn or self._runs_tools)
        return bool(self.dynamic_num_samples or schedules)

    def _rollout(self, samples: list[Any], request_config: RequestConfig, is_global_inputs: bool = False) -> list[Any]:
        outputs = super()._rollout(samples, request_config, is_global_inputs)
        if self._turns_prevent_replacement:
            self.rollouts.require_all(self.samples2requests(samples), outputs)
        return outputs

    def _server_rollout(self, samples: list[Any], request_config: RequestConfig, is_global_inputs: bool) -> list[Any]:
        rollout = functools.partial(super()._server_rollout, samples, request_config, is_global_inputs)
        return self.rollouts.from_server(rollout)

    def resample_encode_failed_inputs(
        self, inputs: list[Any], max_resample_rounds: int = 10, strip_response: bool = True
    ) -> list[Any]:
        with self.backend.phase("decode"):
            return self.groups.drop_unencodable(inputs, strip_response)

    # The run

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: object, **kwargs: object) -> Any:
        backend = self.backend
        backend.resumed_from = resume_from_checkpoint if isinstance(resume_from_checkpoint, str) else None
        models = [self.model, *(one for one in self.reward_funcs if hasattr(one, "get_input_embeddings"))]
        layers = [model.get_input_embeddings() for model in models]
        with backend.watched(self.vllm_client, *layers), temporarily(self.args, async_generate=False):
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            except Preempted:  # it returns, as transformers' trainer does after such a checkpoint
                backend.save_preempted()
                self.control = self.callback_handler.on_train_end(self.args, self.state, self.control)
                return TrainOutput(backend.step, float("nan"), {})
            finally:
                self.rollouts.abandon()

    def log(self, logs: dict[str, float], *args: object, **kwargs: object) -> None:
        self.backend.log_steps(self.passes.take_metrics)
        super().log(logs, *args, **kwargs)

    def _save_checkpoint(self, *args: object, **kwargs: object) -> Any:
        with self._saving(writes=self.args.should_save, resumable=not self.args.save_only_model):
            return super()._save_checkpoint(*args, **kwargs)


class _GradientCallback(TrainerCallback):
    """Tells the gradient guard of each step's end, and drops a skipped step's gradients."""

    def __init__(self, backend: TransformersBackend, guard: GradientGuard) -> None:
        self._backend, self._guard = backend, guard

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._backend.drop_skipped_gradient()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._guard.step_ended()
