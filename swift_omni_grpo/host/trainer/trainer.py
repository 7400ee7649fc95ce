"""ms-swift's GRPO trainer, with each step handed through a guard. The mathematics is untouched."""

import contextlib
import functools
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object
from swift.rlhf_trainers import GRPOTrainer
from swift.rlhf_trainers.utils import profiling_context
from swift.utils import get_logger
from transformers.trainer_utils import TrainOutput

from swift_omni_grpo.errors import Preempted
from swift_omni_grpo.guards.stall import Orders
from swift_omni_grpo.guards.watchdog import Watchdog
from swift_omni_grpo.host import media_settings
from swift_omni_grpo.host.families import has_known_media
from swift_omni_grpo.host.trainer.client import GuardedClient
from swift_omni_grpo.host.trainer.gradients import GradientGuard
from swift_omni_grpo.host.trainer.media import MediaGate
from swift_omni_grpo.host.trainer.parity import Placeholders, on_output
from swift_omni_grpo.host.trainer.passes import Passes, skips_this_pass
from swift_omni_grpo.host.trainer.preemption import Preemption
from swift_omni_grpo.host.trainer.ranks import together
from swift_omni_grpo.host.trainer.rollouts import Rollouts
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.host.trainer.samples import keep_group
from swift_omni_grpo.host.trainer.scoring import Scoring
from swift_omni_grpo.host.trainer.signals import Signals
from swift_omni_grpo.host.trainer.zero_trace import zero3_trace_before_generation
from swift_omni_grpo.media import settings as stored_media
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.rows import media_of

_TIMED = ("decode", "sync", "rollout", "reward", "forward", "backward", "optimizer")


class OmniGRPOTrainer(GRPOTrainer):
    sample_cls = OmniSample
    vllm_client: Any
    eval_dataset: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.settings = Settings.load()
        self.watchdog = Watchdog(kwargs["args"].process_index)
        self._logged_step: int | None = None
        self._resumable_step: int | None = None
        self._first_step = 0
        self.media = MediaGate(self, kwargs["args"], kwargs["template"], self.settings)  # its loaders come early
        super().__init__(*args, **kwargs)
        self.events = EventLog(Path(self.args.output_dir, "omni_grpo"), writes=self.accelerator.is_main_process)
        self.preemption = Preemption(self)
        self.placeholders = Placeholders(self, self.settings)
        self.passes = Passes(self, self.settings)
        self.rollouts = Rollouts(self, self.settings, self.events)
        self.scoring = Scoring(self, self.settings, self.events)
        self.signals = Signals(self, self.settings, self.events)
        self.gradients = GradientGuard(self, self.settings, self.events)
        if self.template.truncation_strategy == "raise" and hasattr(self.eval_dataset, "select"):  # the flag's "delete"
            self.eval_dataset = self.rollouts.groups.without_unencodable(self.eval_dataset)
        if self.is_deepspeed_enabled and not self.use_fast_infer:
            zero3_trace_before_generation()

    def record_metrics(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._metrics["train" if self.model.training else "eval"][name].append(value)

    def waiting(self) -> None:
        """Called again and again during a wait for vLLM that has a deadline of its own."""
        self.watchdog.tick()
        if self.is_in_train:
            self.preemption.interrupt()

    # Weights

    def _prepare_vllm(self) -> None:
        if self.args.use_vllm and self.vllm_mode == "server":
            if self.vllm_client is not None:
                device = self.accelerator.device
                self.vllm_client = GuardedClient(self.vllm_client, self.template, device, self.settings, self.waiting)
            together(lambda: self.vllm_client and self.vllm_client.attach())
        super()._prepare_vllm()

    def _move_model_to_vllm(self, skip_async_check: bool = False) -> None:
        if self.args.async_generate and not skip_async_check:
            self._wait_queue()
        self.rollouts.sync(functools.partial(super()._move_model_to_vllm, skip_async_check=True))

    def _load_state_dict_to_vllm(self, state_dict: dict[str, Any]) -> None:
        self.watchdog.tick()
        self.rollouts.weights.load(state_dict)

    def _collect_state_dict_for_vllm(self, parameter_group: Any = None, parameter_group_no_lora: Any = None) -> Any:
        collect = functools.partial(
            super()._collect_state_dict_for_vllm, parameter_group_no_lora=parameter_group_no_lora
        )
        return self.rollouts.weights.collect(collect, parameter_group)

    # Rollouts

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self.media.watch(super()._get_train_sampler(*args, **kwargs))

    def _rollout_samples(self, inputs: list[Any]) -> list[OmniSample]:
        self.media.expect(inputs)
        return super()._rollout_samples(inputs)

    def _generate_completions(self, samples: list[OmniSample]) -> list[OmniSample]:
        with self.watchdog.phase("decode"):
            samples = self.rollouts.groups.with_readable_media(samples)
        self.media.prefetch()
        bar = contextlib.nullcontext() if self.use_fast_infer else self.placeholders.barred_in(self.model)
        with self.watchdog.phase("rollout"), bar:
            samples = super()._generate_completions(samples)
        return self.rollouts.groups.finish(samples)

    def _fast_infer(self, samples: list[OmniSample]) -> list[OmniSample]:
        samples = super()._fast_infer(samples)
        if self.args.async_generate:  # that thread may run no collective, so its failures are settled here
            if any(gather_object([any(sample.rollout_failure for sample in samples)])):
                self._wait_queue()
                self.media.screen([sample for sample in samples if sample.rollout_failure])  # the first batch was not
            generate = functools.partial(super()._infer_single_or_multi_turn, request_config=self.request_config)
            samples = self.rollouts.groups.settle(samples, generate)
        return samples

    def _infer_single_or_multi_turn(
        self, samples: list[OmniSample], request_config: Any, is_global_inputs: bool = False
    ) -> list[OmniSample]:
        generate = functools.partial(super()._infer_single_or_multi_turn, request_config=request_config)
        samples = generate(samples, is_global_inputs=is_global_inputs)
        if is_global_inputs or not self.use_fast_infer or self._turns_prevent_replacement:
            return samples
        return self.rollouts.groups.settle(samples, generate)

    @property
    def _turns_prevent_replacement(self) -> bool:
        return self.dynamic_num_samples or bool(self.multi_turn_scheduler and not self.enable_server_multi_turn)

    def _rollout(self, samples: list[Any], request_config: Any, is_global_inputs: bool = False) -> list[Any]:
        outputs = super()._rollout(samples, request_config, is_global_inputs)
        if self._turns_prevent_replacement:
            self.rollouts.require_all(self.samples2requests(samples), outputs)
        return outputs

    def _server_rollout(self, samples: list[Any], request_config: Any, is_global_inputs: bool) -> list[Any]:
        rollout = functools.partial(super()._server_rollout, samples, request_config, is_global_inputs)
        return rollout() if is_global_inputs else self.rollouts.from_server(rollout)

    def _engine_infer(self, infer_requests: list[Any], request_config: Any = None, **options: Any) -> list[Any]:
        if not self.use_fast_infer:
            return super()._engine_infer(infer_requests, request_config, **options)
        with profiling_context(self, "generate"), self._disable_sp_context():
            return self.rollouts.generate(infer_requests, request_config)

    def resample_encode_failed_inputs(
        self, inputs: list[Any], max_resample_rounds: int = 10, strip_response: bool = True
    ) -> list[Any]:
        with self.watchdog.phase("decode"):
            return self.rollouts.groups.drop_unencodable(inputs, strip_response)

    # Scoring

    def _compute_rewards_per_func(self, samples: list[OmniSample]) -> Any:
        with self.watchdog.phase("reward"):
            return self.scoring.score(samples, super()._compute_rewards_per_func)

    def split_by_mini_batches(self, samples: list[OmniSample]) -> list[list[OmniSample]]:
        self._chunks = super().split_by_mini_batches(samples)  # under sequence parallelism, other ranks' samples too
        return self._chunks

    def _prepare_batch_inputs(self, samples: list[OmniSample]) -> list[dict[str, Any]]:
        with self.watchdog.phase("decode"), self.passes.collating(samples):
            batches = super()._prepare_batch_inputs(samples)
        if self.use_fast_infer:
            self.rollouts.parity.check(self._chunks, [batch["grpo_batch"] for batch in batches])
        return batches

    def _postprocess_batch(self, samples: list[OmniSample], batch_encoded_inputs: list[dict[str, Any]]) -> None:
        super()._postprocess_batch(samples, batch_encoded_inputs)
        self.signals.check()
        self.gradients.expect(self._chunks)
        self._chunks = []  # they may hold a second copy of the pixels
        self.record_metrics(self.media.take_metrics(self.vllm_client.take_counts() if self.vllm_client else Counter()))

    def _log_rollout(self, samples: list[OmniSample]) -> None:
        super()._log_rollout(samples)
        column = self._logs.setdefault("media", deque(maxlen=self.args.generation_batch_size))
        column.extend(gather_object([media_of(sample.as_row()) for sample in samples]))
        keep_group(self, samples)

    def _get_per_token_logps_and_entropies(self, model: Any, model_inputs: Any, grpo_batch: Any, **options: Any) -> Any:
        if skips_this_pass(grpo_batch):
            return None, None
        with (
            self.watchdog.phase("forward"),
            self.placeholders.barred_in(model, scoring=True),
            self.rollouts.parity.probing(model, grpo_batch),
        ):
            logps, entropies = super()._get_per_token_logps_and_entropies(model, model_inputs, grpo_batch, **options)
        self.rollouts.parity.scored(grpo_batch, logps)
        return self.placeholders.tidy(logps, grpo_batch.completion_mask), entropies

    def _get_per_token_logps_and_entropies_single(
        self, model: Any, model_inputs: Any, grpo_batch: Any, compute_entropy: bool = False
    ) -> Any:
        stock = super()._get_per_token_logps_and_entropies_single
        return self.passes.score(stock, model, model_inputs, grpo_batch, compute_entropy)

    # The run

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._resumed_from = resume_from_checkpoint if isinstance(resume_from_checkpoint, str) else None
        with (
            self.preemption.watching(self.events.folder if self.accelerator.is_main_process else None),
            self._watched(),
            self.events.recording_the_end(lambda: self.state.global_step),
        ):
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            except Preempted:
                return self._end_preempted()

    def _end_preempted(self) -> Any:
        """It returns, as transformers' trainer does after such a checkpoint."""
        step, checkpoint = self.state.global_step, self.save_resumable_checkpoint()
        resume = f"Resume with --resume_from_checkpoint {checkpoint}" if checkpoint else "There was nothing to save."
        self.events.record("preempted", step=step, cause=f"SIGTERM came after step {step}.", checkpoint=checkpoint)
        get_logger().warning(f"Pre-empted after step {step}. {resume}")
        self.control = self.callback_handler.on_train_end(self.args, self.state, self.control)
        return TrainOutput(step, float("nan"), {})

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self.watchdog.enter("optimizer", self.state.global_step)  # what remains once this method has returned
        if self._logged_step is None:
            self._first_step = self.state.global_step
            self._logged_step, _ = self.state.global_step, self.watchdog.take_seconds()
        self.preemption.check()
        self.rollouts.weights.note_trainable()
        with self.watchdog.phase("backward"):
            stock = functools.partial(super().training_step, model, inputs, num_items_in_batch)
            return self.gradients.micro_step(model, stock)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._logged_step is not None:
            seconds, steps = self.watchdog.take_seconds(), self.state.global_step - self._logged_step
            self._logged_step = self.state.global_step
            if steps and self.model.training:
                self.record_metrics(self.passes.take_metrics(steps))
                self.record_metrics({f"omni/seconds/{phase}": seconds[phase] / steps for phase in _TIMED})
        super().log(logs, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        with self.watchdog.phase("save", self._checkpoint_folder):
            result = super()._save_checkpoint(*args, **kwargs)
            if self.settings.remember_media and has_known_media(self.template) and self.args.should_save:
                stored_media.save(media_settings.current(self.template), self._checkpoint_folder)
            self.gradients.saved(self._checkpoint_folder)
            self.accelerator.wait_for_everyone()  # so that the other ranks wait under the deadline of a save
        self._resumable_step = None if self.args.save_only_model else self.state.global_step
        return result

    def save_resumable_checkpoint(self) -> str | None:
        """Save the last finished step, with its optimizer state. All ranks must call it."""
        if self.state.global_step == self._first_step:
            return self._resumed_from
        if self._resumable_step != self.state.global_step:  # writing it again could only damage it
            sentinel = self._checkpoint_folder / "checkpoint-is-incomplete.txt"  # transformers' name
            sentinel.parent.mkdir(parents=True, exist_ok=True)
            sentinel.touch()
            with mock.patch.object(self.args, "save_only_model", False):
                self._save_checkpoint(self.model_wrapped, None)
            sentinel.unlink(missing_ok=True)
        return str(self._checkpoint_folder)

    @property
    def _checkpoint_folder(self) -> Path:
        return Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        settings, several = self.settings, self.accelerator.num_processes > 1
        if not settings.watchdog:
            yield
            return
        (name,) = broadcast_object_list([time.strftime("stall-%Y%m%d-%H%M%S")])
        waits = settings.watchdog_deadline + settings.sync_timeout
        orders = Orders(
            rank=self.accelerator.process_index,
            world_size=self.accelerator.num_processes,
            pid=os.getpid(),
            folder=str(self.events.folder / name),
            deadline=settings.watchdog_deadline,
            # A broadcast or a handshake has its own deadline, which can recover, so that one goes first.
            longer={
                "setup": max(settings.recovery_timeout, waits),
                "save": settings.save_timeout,
                "sync": max(settings.watchdog_deadline, settings.sync_timeout + 12),
                "recovery": waits,
            },
            servers=[server.http.url for server in getattr(self.vllm_client, "servers", [])],
        )
        store = dist.distributed_c10d._get_default_store() if several else None
        world: Any = dist.group.WORLD
        collectives = world._get_sequence_number_for_group if several else int
        # Any pass is progress: a token of transformers' generate, say, or of an evaluation by EvalScope.
        passes = on_output(self.model.get_input_embeddings(), lambda _: self.watchdog.tick())
        with passes, self.watchdog.watching(orders, store, collectives):
            yield
