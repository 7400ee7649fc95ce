"""Skips a step whose gradient is not finite or is a spike, on all ranks together."""

import math
from pathlib import Path

import torch

from swift_omni_grpo.backend import Backend
from swift_omni_grpo.errors import GradientError
from swift_omni_grpo.guards.norms import worst_modules
from swift_omni_grpo.guards.spikes import NormHistory
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.utils.events import finite
from swift_omni_grpo.utils.rows import describe
from swift_omni_grpo.utils.upstream import logger
from swift_omni_grpo.utils.wording import some_of


class GradientGuard:
    """Checks each step's gradient norm, skips a bad step, and stops the run after too many skips in a row."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._history = backend, NormHistory(backend.settings.spike_factor)
        self._passes: list[tuple[torch.Tensor, list[OmniSample]]] = []  # this step's losses, each with its samples
        self._skip: tuple[float, dict[str, float]] | None = None  # a skipped step's norm, and its worst modules
        self._good: list[Path] = []  # checkpoints from before the skips began

    def resume(self, checkpoint: Path) -> None:
        """Load a checkpoint's history of norms on rank 0, and share it. All ranks must call it."""
        self._good.append(checkpoint)
        self._backend.together(lambda: self._history.resume(checkpoint) if self._backend.rank == 0 else None)
        self._history = self._backend.gather([self._history])[0]  # other nodes may not have the file

    def passed(self, loss: torch.Tensor, samples: list[OmniSample]) -> None:
        """Remember a micro-batch's loss and samples, so that a skipped step can name its rows."""
        self._passes.append((loss, samples))

    def judge(self) -> None:
        """Skip the optimizer step if the gradient's norm is not finite or is a spike.

        Call it once the gradient is complete and before clipping, which would spread one module's NaN over all.
        """
        backend, norm = self._backend, self._backend.gradient_norm()
        if norm is not None and not self._history.accepts(norm):
            self._skip = norm, worst_modules(backend.gather(backend.gradient_shares()))
            backend.skip_step(norm)

    def step_ended(self) -> None:
        """Report the step if it was skipped, and raise GradientError after too many skips in a row."""
        skip, passes, self._skip, self._passes = self._skip, self._passes, None, []
        self._backend.log({"omni/skipped_steps": self._history.skipped})
        if skip:
            cause = self._report(*skip, passes)
            if self._history.in_a_row > self._backend.settings.max_skipped_steps:
                self._stop(skip[0], cause)

    def saved(self, checkpoint: Path, writes: bool) -> None:
        """Store the history in a new checkpoint if this rank `writes`, and note whether that checkpoint is good."""
        if writes:
            self._history.save(checkpoint)
        if not self._history.in_a_row:
            self._good.append(checkpoint)

    def _report(
        self, norm: float, modules: dict[str, float], passes: list[tuple[torch.Tensor, list[OmniSample]]]
    ) -> str:
        backend, limit = self._backend, self._history.limit
        losses = backend.gather([(abs(loss.item()), [describe(s.as_row()) for s in own]) for loss, own in passes])
        losses.sort(key=lambda pair: -pair[0] if math.isfinite(pair[0]) else -math.inf)
        rows = list(dict.fromkeys(row for _, chunk in losses for row in chunk))
        kind, why = "non_finite", "the gradient is not finite"
        if math.isfinite(norm):
            kind, why = "spike", f"the gradient's norm is {norm:.3g}, against a limit of {limit:.3g}"
        step = backend.step
        cause = f"Step {step} was skipped: {why}. Worst modules: {', '.join(modules)}. It held {some_of(rows, 'and')}."
        logger.warning(cause)
        backend.events.record(
            "skipped_step",
            step=step - 1,
            kind=kind,
            cause=why,
            norm=finite(norm),
            limit=limit,
            modules=[{"name": name, "norm": finite(own)} for name, own in modules.items()],
            rows=rows,
        )
        return cause

    def _stop(self, norm: float, cause: str) -> None:
        backend, count = self._backend, self._history.in_a_row
        good = backend.gather([next((str(path) for path in reversed(self._good) if path.is_dir()), None)])[0]
        if backend.step > self._history.skipped:  # some update is worth keeping
            latest = backend.save(keep_all=True)  # the good one too
            where = f"The last good checkpoint is {good or latest}"
            where += f"; the weights as the skips found them are in {latest}." if good else "."
            good = good or latest
        else:
            where = f"The last good checkpoint is {good}." if good else "No update was made, so there is no checkpoint."
        remedy = "Try a lower --learning_rate, bf16 in the place of fp16, or another --attn_impl, and check those rows."
        if math.isfinite(norm):
            remedy += " If such norms are normal for this model, raise OMNI_GRPO_SPIKE_FACTOR."
        summary = f"{count} steps in a row were skipped (OMNI_GRPO_MAX_SKIPPED_STEPS)"
        backend.events.record("gave_up", step=backend.step, cause=summary, checkpoint=good)
        raise GradientError(f"{cause}\n{summary}. {remedy}\n{where}")
