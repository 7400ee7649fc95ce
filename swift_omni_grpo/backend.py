"""What features need from a trainer. backends/ has one implementation for each of ms-swift's trainers."""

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
    """All ranks must call a method that is marked collective."""

    args: Any  # ms-swift's flags. Features read only those that both its trainers have
    template: Any
    rank: int
    world_size: int
    device: torch.device
    settings: Settings
    events: EventLog

    @property
    def dataset(self) -> Any:
        """The training rows."""

    @property
    def step(self) -> int:
        """The optimizer steps that have finished."""

    @property
    def training(self) -> bool:
        """False during an evaluation."""

    @property
    def group_size(self) -> int: ...

    @property
    def whole_groups(self) -> bool:
        """False where a scheduler has given any number of samples for a prompt."""

    @property
    def preempted(self) -> bool:
        """Whether this rank has had SIGTERM, and is to save."""

    @property
    def syncs_adapter(self) -> bool:
        """Whether vLLM holds the base weights, and takes LoRA as an adapter."""

    def gather(self, items: list[T]) -> list[T]:
        """Collective: all ranks' items, in the order of the ranks."""

    def log(self, metrics: Mapping[str, float]) -> None: ...

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Tells the watchdog and the step's timer what this rank is doing."""

    def tick(self) -> None:
        """Progress within a phase."""

    def stop_if_preempted(self) -> None:
        """Collective: raises Preempted on all ranks once any has had the signal."""

    def with_ids(self, samples: list[OmniSample]) -> list[OmniSample]:
        """Collective: the samples as a rollout takes them, with their system prompt and ids."""

    def export_weights(self, send: Send, full: bool) -> float | None:
        """Collective: hands over all weights, or those that training changes, and alters none.

        Returns the share of a LoRA update that merging it into half precision has rounded away.
        """

    def gradient_norm(self) -> float | None:
        """Collective: before clipping. None where a loss scaler will skip this step by itself."""

    def gradient_shares(self) -> list[tuple[int, str, float]]:
        """For each parameter: its place in the model, its module, and this rank's share of its squared norm."""

    def skip_step(self, norm: float) -> None:
        """The step that is due moves the counters and the schedule, but no weight."""

    def save(self, *, keep_all: bool = False) -> str | None:
        """Collective: a resumable checkpoint of the last finished step. With `keep_all`, no older one is deleted."""

    def raise_together(self, error: OmniGRPOError | None) -> None:
        """Collective: raises on every rank if any has an error, so that none is left waiting."""
        if first := next(filter(None, self.gather([error])), None):
            raise error or first

    def together(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OmniGRPOError as error:
            self.raise_together(error)
        else:
            self.raise_together(None)

    def waiting(self) -> None:
        """Called again and again while vLLM works. SIGTERM ends the wait as a fault would, which all ranks hear of."""
        self.tick()
        if self.preempted:
            raise ServerFault("the job is being pre-empted")

    def warn(self, kind: str, message: str | None) -> None:
        """Of a weak learning signal."""
        if message and self.settings.signal_warnings:
            logger.warning(message)
            self.events.record("warning", step=self.step, kind=kind, message=message)
