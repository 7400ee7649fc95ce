"""Skips a step whose gradient is not finite or is a spike, on all ranks together."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from accelerate.utils import broadcast_object_list, gather_object
from swift.utils import get_logger
from transformers import TrainerCallback

from swift_omni_grpo.errors import GradientError
from swift_omni_grpo.guards.norms import Squares, worst_modules
from swift_omni_grpo.guards.rows import some_of
from swift_omni_grpo.guards.spikes import NormHistory, Skip
from swift_omni_grpo.host.trainer import zero
from swift_omni_grpo.host.trainer.ranks import together
from swift_omni_grpo.host.trainer.sample import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.rows import describe

logger = get_logger()


class GradientGuard(TrainerCallback):
    def __init__(self, trainer: Any, settings: Settings, events: EventLog) -> None:
        self._trainer, self._settings, self._events = trainer, settings, events
        self._history = NormHistory(settings.spike_factor)
        self._rows: list[list[str]] = []  # of each micro-batch of the last rollout
        self._passes: list[tuple[torch.Tensor, list[str]]] = []  # this step's losses, each with its rows
        self._skip: tuple[Skip, Squares] | None = None
        self._good: list[Path] = []  # checkpoints from before the skips began
        if settings.gradient_guard:
            trainer.add_callback(self)

    def expect(self, chunks: list[list[OmniSample]]) -> None:
        if self._trainer.model.training:
            self._rows = [[describe(sample.as_row()) for sample in chunk] for chunk in chunks]

    def micro_step(self, model: Any, stock: Callable[[], torch.Tensor]) -> torch.Tensor:
        trainer = self._trainer
        if not self._settings.gradient_guard:
            return stock()
        place, steps_itself = trainer._step, trainer.is_deepspeed_enabled
        # DeepSpeed steps inside accelerate's backward, before any callback.
        guarded = functools.partial(self._engine_step, model, model.step) if steps_itself else None
        with mock.patch.object(model, "step", guarded) if guarded else contextlib.nullcontext():
            loss = stock()
        self._passes.append((loss, self._rows[place % len(self._rows)]))
        if trainer.accelerator.sync_gradients and not steps_itself:
            self._judge_before_clipping()
        return loss

    def saved(self, checkpoint: Path) -> None:
        if self._settings.gradient_guard and self._trainer.args.should_save:
            self._history.save(checkpoint)
        if not self._history.in_a_row:
            self._good.append(checkpoint)

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if isinstance(args.resume_from_checkpoint, str):
            checkpoint = Path(args.resume_from_checkpoint)
            self._good.append(checkpoint)
            together(lambda: self._history.resume(checkpoint) if args.process_index == 0 else None)
            (self._history,) = broadcast_object_list([self._history])  # other nodes may not have the file

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._skip and not self._trainer.is_deepspeed_enabled:
            self._trainer.model.zero_grad(set_to_none=True)  # optimizers pass over a parameter with no gradient

    def on_step_end(self, *_: Any, **__: Any) -> None:
        skip, passes, self._skip, self._passes = self._skip, self._passes, None, []
        self._trainer.record_metrics({"omni/skipped_steps": self._history.skipped})
        if skip:
            cause = self._report(*skip, passes)
            if self._history.in_a_row > self._settings.max_skipped_steps:
                self._stop(skip[0], cause)

    def _engine_step(self, engine: Any, step: Callable[[], None]) -> None:
        self._judge(zero.squares(engine), scaler_reacts=zero.lowers_its_scale(engine) and zero.loss_scale(engine) > 1)
        if self._skip:
            zero.skip(engine, step, self._skip[0].norm)
        else:
            step()

    def _judge_before_clipping(self) -> None:
        """Clipping would spread one module's NaN over all."""
        trainer, accelerator = self._trainer, self._trainer.accelerator
        scale = accelerator.scaler.get_scale() if accelerator.scaler else 1
        copies = 1 if trainer.is_fsdp_enabled else accelerator.num_processes
        gradients = ((parameter, parameter.grad) for parameter in trainer.model.parameters())
        self._judge(Squares.of(gradients, accelerator.device, scale=scale, copies=copies), scaler_reacts=scale > 1)

    def _judge(self, squares: Squares, *, scaler_reacts: bool) -> None:
        total = squares.values.sum()
        if self._trainer.accelerator.num_processes > 1:
            torch.distributed.all_reduce(total)
        norm = math.sqrt(total.item())
        if scaler_reacts and not math.isfinite(norm):
            return  # fp16's loss scaler skips this step and lowers its scale, which is routine
        if skip := self._history.judge(norm):
            self._skip = skip, squares

    def _report(self, skip: Skip, squares: Squares, passes: list[tuple[torch.Tensor, list[str]]]) -> str:
        trainer = self._trainer
        modules = worst_modules(gather_object(squares.by_module(trainer.model)))
        losses = gather_object([(abs(loss.item()), rows) for loss, rows in passes])
        losses.sort(key=lambda pair: -pair[0] if math.isfinite(pair[0]) else -math.inf)
        rows = list(dict.fromkeys(row for _, chunk in losses for row in chunk))
        step = trainer.state.global_step
        cause = f"Step {step} was skipped: {skip}. Worst modules: {', '.join(modules)}. It held {some_of(rows, 'and')}."
        logger.warning(cause)
        self._events.record(
            "skipped_step",
            step=step - 1,
            kind=skip.reason,
            cause=str(skip),
            norm=_json(skip.norm),
            limit=skip.limit,
            modules=[{"name": name, "norm": _json(norm)} for name, norm in modules.items()],
            rows=rows,
        )
        return cause

    def _stop(self, skip: Skip, cause: str) -> None:
        trainer, count = self._trainer, self._history.in_a_row
        (good,) = broadcast_object_list([next((str(path) for path in reversed(self._good) if path.is_dir()), None)])
        if trainer.state.global_step > self._history.skipped:  # some update is worth keeping
            with mock.patch.object(trainer.args, "save_total_limit", None):  # which could delete the good one
                latest = trainer.save_resumable_checkpoint()
            where = f"The last good checkpoint is {good or latest}"
            where += f"; the weights as the skips found them are in {latest}." if good else "."
            good = good or latest
        else:
            where = f"The last good checkpoint is {good}." if good else "No update was made, so there is no checkpoint."
        remedy = "Try a lower --learning_rate, bf16 in the place of fp16, or another --attn_impl, and check those rows."
        if skip.reason == "spike":
            remedy += " If such norms are normal for this model, raise OMNI_GRPO_SPIKE_FACTOR."
        summary = f"{count} steps in a row were skipped (OMNI_GRPO_MAX_SKIPPED_STEPS)"
        self._events.record("gave_up", step=trainer.state.global_step, cause=summary, checkpoint=good)
        raise GradientError(f"{cause}\n{summary}. {remedy}\n{where}")


def _json(norm: float) -> float | None:
    return norm if math.isfinite(norm) else None
