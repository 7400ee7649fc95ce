"""The code that both backends share: the watchdog, the step's timer, and the checkpoint that ends a run early."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate.utils import gather_object

from swift_omni_grpo.backend import Backend, T
from swift_omni_grpo.backends.preemption import Preemption
from swift_omni_grpo.compute.optimizations import Optimizations
from swift_omni_grpo.errors import OmniGRPOError, Preempted, RecoveryFailed
from swift_omni_grpo.guards.stall import MonitorConfig
from swift_omni_grpo.guards.watchdog import Watchdog
from swift_omni_grpo.media import active_settings
from swift_omni_grpo.media import settings as stored_media
from swift_omni_grpo.media.active_settings import TOOL_SETTINGS
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.checkpoints import INCOMPLETE, how_to_resume, resumed_from
from swift_omni_grpo.utils.events import OPTIMIZATIONS, EventLog
from swift_omni_grpo.utils.secrets import redact
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import on_and_off

if TYPE_CHECKING:
    from swift.megatron.arguments import MegatronRLHFArguments
    from swift.megatron.trainers.grpo_trainer import MegatronGRPOTrainer
    from swift.rlhf_trainers import GRPOConfig, GRPOTrainer
    from swift.template import Template

    from swift_omni_grpo.rollout.client import GuardedClient

_TIMED = ("decode", "sync", "rollout", "reward", "forward", "backward", "optimizer")


class BaseBackend(Backend):
    """The part of `Backend` that is the same under both trainers."""

    preemption: Preemption
    overlap = "Rewards and passes wait for the whole rollout, because of Megatron."  # the other trainer says its own

    def __init__(
        self,
        trainer: "GRPOTrainer | MegatronGRPOTrainer",
        args: "GRPOConfig | MegatronRLHFArguments",
        template: "Template",
        device: torch.device,
    ) -> None:
        """Create the backend before the trainer's own set-up, which already contacts the server."""
        rank, self.world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._trainer, self.args, self.template, self.rank, self.device = trainer, args, template, rank, device
        self.settings, self.watchdog = Settings.load(), Watchdog(rank)
        self.events = EventLog(Path(args.output_dir, "omni_grpo"), writes=rank == 0)
        self.resumed_from = resumed_from(vars(args))
        self.resumable_step: int | None = None  # of the last checkpoint, if that holds the optimizer's state
        self._first_step: int | None = None
        self._timed_step = 0
        self._begun_step: int | None = None
        self._announced: list[Optimizations] = []
        self.is_async = args.async_generate
        if self.is_async and not args.rollout_importance_sampling_mode:
            args.rollout_importance_sampling_mode = "token_truncate"
            logger.info("--async_generate corrects the loss with --rollout_importance_sampling_mode token_truncate.")

    @property
    def dataset(self) -> Any:
        return self._trainer.train_dataset

    @property
    def step(self) -> int:
        return self._trainer.state.global_step

    @property
    def whole_groups(self) -> bool:
        return not getattr(self._trainer, "dynamic_num_samples", False)  # which Megatron's trainer does not support

    @property
    def syncs_adapter(self) -> bool:
        return self._trainer.rollout_enable_lora and self._trainer.base_sync_done

    @property
    def group_size(self) -> int:
        return self._trainer.num_generations if self.training else self._trainer.num_generations_eval

    def with_ids(self, samples: list[OmniSample]) -> list[OmniSample]:
        return self._trainer._preprocess_inputs(samples)

    def gather(self, items: list[T]) -> list[T]:
        return gather_object(items)

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return self.watchdog.phase(name)

    def tick(self) -> None:
        self.watchdog.tick()

    @property
    def preempted(self) -> bool:
        return self.preemption.requested

    def stop_if_preempted(self) -> None:
        if self.preemption.saves and any(self.gather([self.preemption.requested])):
            raise Preempted

    def announce(self, allowed: Optimizations) -> None:
        """Log and record which optimizations are on, unless this run has already listed the same."""
        if allowed not in self._announced:
            self._announced.append(allowed)
            logger.info(f"Optimizations:\n{on_and_off(allowed.by_title(), '  ')}")
            self.events.record(OPTIMIZATIONS, step=self.step, ruled_out_by=allowed.by_title())

    def begin_step(self) -> None:
        """Tell the watchdog that a step is under way, and start the timer at the run's first step."""
        self.watchdog.enter("optimizer", self.step)  # what remains outside the other phases
        if self._first_step is None:
            self._first_step = self._timed_step = self.step
            self.watchdog.take_seconds()
        if self._begun_step != self.step:
            self._begun_step = self.step
            self.watchdog.take_spans()

    def log_steps(self, metrics_of: Callable[[int], dict[str, float]]) -> None:
        """Log each phase's mean seconds in the training steps since the last call, and `metrics_of(steps)`."""
        seconds, steps = self.watchdog.take_seconds(), 0 if self._first_step is None else self.step - self._timed_step
        self._timed_step = self.step
        client, wall = self._trainer.vllm_client, sum(seconds.values())
        busy = client.timeline.take_busy_seconds() if client else None
        if steps and self.training:
            self.log(metrics_of(steps) | {f"omni/seconds/{phase}": seconds[phase] / steps for phase in _TIMED})
            if busy is not None:
                self.log({"omni/trainer_idle": seconds["rollout"] / wall, "omni/engine_idle": max(1 - busy / wall, 0)})
                self._write_timeline(client)

    def _write_timeline(self, client: "GuardedClient") -> None:
        """Write the last step's timeline, for the report."""
        workers = sum(server.status["workers"] for server in client.servers)
        details = {"step": self.step, "ranks": self.world_size, "workers": workers, "stale": self.is_async}
        spans, size = self.watchdog.take_spans(), self.args.generation_batch_size
        client.timeline.write(self.events.folder, spans, size, **details, overlap=self.overlap)

    @contextlib.contextmanager
    def watched(self, client: "GuardedClient | None", *layers: torch.nn.Module) -> Iterator[None]:
        """Run training under the watchdog and the SIGTERM handler, and record any error that ends it.

        All ranks must enter it. Any forward pass through `layers` counts as progress, such as one token of `generate`.
        """
        settings, several = self.settings, self.world_size > 1
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.preemption.handling(self.events.folder if self.rank == 0 else None))
            if settings.watchdog:
                world: Any = dist.group.WORLD
                store = dist.distributed_c10d._get_default_store() if several else None
                collectives = world._get_sequence_number_for_group if several else int
                for layer in layers:
                    stack.enter_context(layer.register_forward_hook(lambda *_: self.tick()))
                stack.enter_context(self.watchdog.watching(self._monitor_config(client), store, collectives))
            try:
                yield
            except Exception as error:
                self._give_up(error)
                raise

    def _give_up(self, error: Exception) -> None:
        """Record the error that ends the run, unless its guard already has.

        If every rank has raised one of the plugin's own errors, a checkpoint is saved first.
        """
        cause, is_recorded = redact(f"{type(error).__name__}: {error}"), self.events.last == "gave_up"
        checkpoint = None
        # Any other error may have come in the middle of an update, and a stuck device can save nothing.
        can_save = isinstance(error, OmniGRPOError) and not isinstance(error, RecoveryFailed) and not is_recorded
        if self.world_size > 1 and not isinstance(error, OmniGRPOError):  # torchrun may end this rank while it waits
            logger.error(f"Rank {self.rank} has failed.", exc_info=error)
        others = self.watchdog.fail(cause, can_save)
        all_can_save = can_save and len(others) == self.world_size - 1 and all(other.can_save for other in others)
        if all_can_save and (checkpoint := self.save(keep_all=True)):
            logger.warning(f"The run has stopped after step {self.step}. {how_to_resume(checkpoint)}")
        if not is_recorded:
            self.events.record("gave_up", step=self.step, cause=cause, checkpoint=checkpoint)

    def _monitor_config(self, client: "GuardedClient | None") -> MonitorConfig:
        """Return the watchdog's deadlines and the folder for its stall report. All ranks must call it."""
        settings, name = self.settings, self.gather([time.strftime("stall-%Y%m%d-%H%M%S")])[0]
        waits = settings.watchdog_deadline + settings.sync_timeout
        return MonitorConfig(
            rank=self.rank,
            world_size=self.world_size,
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
            servers=[server.http.url for server in getattr(client, "servers", [])],
        )

    def served_in_fp32(self, client: "GuardedClient | None") -> bool:
        """Return whether every rollout server runs in fp32.

        All ranks must call it. It is True without a server, because a colocated engine has the trainer's dtype.
        """
        dtypes = self.gather([server.description["dtype"] for server in getattr(client, "servers", [])])
        return set(dtypes) <= {"torch.float32"}

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.args.output_dir, f"checkpoint-{self.step}")

    def save(self, *, keep_all: bool = False) -> str | None:
        if self._first_step in (None, self.step):
            return self.resumed_from
        if self.resumable_step != self.step:  # writing it again could only damage it
            sentinel = self.checkpoint_folder / INCOMPLETE
            sentinel.parent.mkdir(parents=True, exist_ok=True)
            sentinel.touch()
            self._save_resumable(None if keep_all else self.args.save_total_limit)
            sentinel.unlink(missing_ok=True)
        return str(self.checkpoint_folder)

    def _save_resumable(self, save_total_limit: int | None) -> None:
        """Run the trainer's own save, with the optimizer's state whatever the flags say. All ranks must call it."""
        raise NotImplementedError

    def finish_checkpoint(self, folder: Path) -> None:
        """Add what a saved model needs to be served as it was trained."""
        if self.settings.remember_media and self.template.model_meta.is_multimodal:
            tools = {name: value for name, value in self.settings.changed().items() if name in TOOL_SETTINGS}
            stored_media.save(active_settings.given() | active_settings.current(self.template) | tools, folder)
        active_settings.make_portable(folder, self.template.max_pixels)

    def save_preempted(self) -> None:
        """Save a checkpoint after SIGTERM, record the event, and log how to resume."""
        step, checkpoint = self.step, self.save()
        resume = how_to_resume(checkpoint) if checkpoint else "There was nothing to save."
        self.events.record("preempted", step=step, cause=f"SIGTERM came after step {step}.", checkpoint=checkpoint)
        logger.warning(f"Pre-empted after step {step}. {resume}")
