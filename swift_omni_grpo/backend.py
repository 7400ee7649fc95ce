"""The interface that features use instead of a trainer. backends/ implements it for each of ms-swift's trainers."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import torch

from swift_omni_grpo.errors import OmniGRPOError, ServerFault
from swift_omni_grpo.records import OmniSample
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.upstream import logger

T = TypeVar("T")
Send = Callable[[Iterable[tuple[str, torch.Tensor]], dict[str, Any] | None], None]  # tensors, and an adapter's config


class Backend(Protocol):
    """The operations that features need from a trainer. All ranks must call a method that is marked collective."""

    args: Any  # ms-swift's flags. Features read only those that both its trainers have
    template: Any
    rank: int
    world_size: int
    device: torch.device
    settings: Settings
    events: EventLog
    is_async: bool = False  # whether each training rollout is sampled during the one before it

    @property
    def dataset(self) -> Any:
        """Return the training data set."""

    @property
    def step(self) -> int:
        """Return the number of optimizer steps that have finished."""

    @property
    def training(self) -> bool:
        """Return True during training, and False during an evaluation."""

    @property
    def group_size(self) -> int:
        """Return the number of completions for each prompt, which an evaluation may set apart."""

    @property
    def whole_groups(self) -> bool:
        """Return whether each prompt has `group_size` samples. A multi-turn scheduler may give it any number."""

    @property
    def preempted(self) -> bool:
        """Return whether this rank has received SIGTERM, and is to save a checkpoint."""

    @property
    def syncs_adapter(self) -> bool:
        """Return whether vLLM holds the base weights and receives LoRA as a separate adapter."""

    def gather(self, items: list[T]) -> list[T]:
        """Return all ranks' items, concatenated in rank order. Collective."""

    def log(self, metrics: Mapping[str, float]) -> None:
        """Add metrics to the next log line. Repeated values of one metric are averaged."""

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Return a context that tells the watchdog and the step's timer which phase this rank is in."""

    def tick(self) -> None:
        """Tell the watchdog that the current phase is making progress."""

    def stop_if_preempted(self) -> None:
        """Raise Preempted on all ranks once any has received SIGTERM. Collective."""

    def with_ids(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Return the samples ready for a rollout, with their system prompt and ids. Collective."""

    def export_weights(self, send: Send, full: bool) -> float | None:
        """Pass all weights to `send` if `full`, or else those that training changes. No weight is altered. Collective.

        Returns the share of a LoRA update that merging it into half precision has rounded away.
        """

    def gradient_norm(self) -> float | None:
        """Return the gradient norm before clipping, or None if a loss scaler will skip this step itself. Collective."""

    def gradient_shares(self) -> list[tuple[int, str, float]]:
        """Return each parameter's place in the model, its module, and this rank's share of its squared grad norm."""

    def skip_step(self, norm: float) -> None:
        """Make the pending optimizer step advance the counters and the schedule, but change no weight."""

    def save(self, *, keep_all: bool = False) -> str | None:
        """Save a resumable checkpoint of the last finished step, and return its path. Collective.

        With `keep_all`, no older checkpoint is deleted.
        """

    def raise_together(self, error: OmniGRPOError | None) -> None:
        """Raise on every rank if any rank has an error, so that none is left waiting. Collective."""
        if first := next(filter(None, self.gather([error])), None):
            raise error or first

    def together(self, action: Callable[[], object]) -> None:
        """Run `action`, and raise on every rank if it raised an OmniGRPOError on any. Collective."""
        try:
            action()
        except OmniGRPOError as error:
            self.raise_together(error)
        else:
            self.raise_together(None)

    def waiting(self) -> None:
        """Report progress while vLLM works, and raise ServerFault once this rank has received SIGTERM.

        It is called repeatedly. SIGTERM ends the wait as a server fault would, because all ranks learn of those.
        """
        self.tick()
        if self.preempted:
            raise ServerFault("the job is being pre-empted")

    def warn(self, kind: str, message: str | None) -> None:
        """Log and record a warning about a weak learning signal, if there is a message and such warnings are on."""
        if message and self.settings.signal_warnings:
            logger.warning(message)
            self.events.record("warning", step=self.step, kind=kind, message=message)
