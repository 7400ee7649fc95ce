"""Lays out one step's timeline, and estimates which change would shorten the waiting most."""

import statistics
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from swift_omni_grpo.rollout import timeline
from swift_omni_grpo.tools.report.records import read
from swift_omni_grpo.tools.report.stored_run import Run

_WORTHWHILE = 1.05
_NARROWEST = 0.05  # percent of the step, for a bar that can be seen
Seconds = Annotated[float, Field(ge=0, lt=1e9)]


@dataclass(frozen=True)
class Change:
    """A change to a run, with its estimated effect. Both figures are 1 for no effect, and higher is better."""

    title: str
    speed: float  # steps an hour
    per_gpu: float  # steps a GPU-hour


class Timeline(BaseModel):
    """The record in `timeline.json`, which docs/records.md describes."""

    step: int
    ranks: PositiveInt
    workers: PositiveInt
    stale: bool
    overlap: str
    trainer: list[tuple[str, Seconds, Seconds]] = Field(min_length=1)
    engine: list[tuple[Seconds, Seconds]]
    groups: list[Seconds]
    median_group: float = Field(ge=0, le=1)

    @property
    def seconds(self) -> float:
        return max(self.trainer[-1][2], 1e-3)

    def percent(self, seconds: float) -> float:
        return round(100 * seconds / self.seconds, 2)

    def bars(self) -> list[tuple[str, float, float]]:
        """Return the trainer's phases that are wide enough to see, each with its left edge and width in percent."""
        bars = [(phase, self.percent(start), self.percent(end - start)) for phase, start, end in self.trainer]
        return [bar for bar in bars if bar[2] >= _NARROWEST]


@dataclass(frozen=True)
class Waiting:
    """A run's latest timeline, and the mean shares of its steps in which the trainer and the engine were idle."""

    timeline: Timeline
    trainer_idle: float
    engine_idle: float

    @classmethod
    def of(cls, run: Run) -> "Waiting | None":
        """Return the waiting of a run with a server, or None if it has recorded none."""
        idle = [[v for _, v in run.series(f"omni/{side}_idle") if 0 <= v <= 1] for side in ("trainer", "engine")]
        record = next(read(run.folder / "omni_grpo" / timeline.FILE, run.notes, timeline.FORMAT), None)
        if record is None or not all(idle):
            return None
        try:
            return cls(Timeline.model_validate(record), *map(statistics.fmean, idle))
        except ValidationError:
            run.notes.append(f"{timeline.FILE} is damaged, so no timeline is shown.")
            return None

    def changes(self) -> list[Change]:
        """Return the changes that this run could make, the best for each GPU-hour first.

        Serving GPUs are taken to shorten only the time until the median group has finished. What follows is the wait
        for a few long completions, which one GPU samples as fast as many.
        """
        own, waits, sampling = self.timeline, self.trainer_idle, 1 - self.engine_idle
        works, crowded = max(1 - waits, 1e-3), sampling * own.median_group

        def with_workers(title: str, factor: float) -> Change:
            longer = crowded / factor - crowded
            step = max(sampling + longer, works) if own.stale else works + max(waits + longer, 0)
            now = max(sampling, works) if own.stale else 1
            return Change(
                title, now / step, now / step * (own.ranks + own.workers) / (own.ranks + own.workers * factor)
            )

        changes = [with_workers("Twice the serving GPUs", 2)]
        if own.workers > 1:
            changes.append(with_workers("Half the serving GPUs", 0.5))
        if not own.stale:
            speed = 1 / max(sampling, works)
            changes.append(Change("Staleness, with --async_generate", speed, speed))
        return sorted(changes, key=lambda change: -change.per_gpu)

    def advice(self) -> str:
        """Return a sentence on the change that would gain most."""
        best = self.changes()[0]
        if best.per_gpu < _WORTHWHILE:
            return "None of these changes would give many more steps for a GPU-hour."
        return f"{best.title} would gain most: about {best.per_gpu:.2f} times the steps for a GPU-hour."
