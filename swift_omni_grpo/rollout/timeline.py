"""Records when the servers were generating, and writes `timeline.json`, which shows one step of trainer and engine."""

import contextlib
import json
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from swift_omni_grpo.utils.files import replacing

FILE = "timeline.json"
FORMAT = 1
Span = tuple[str, float, float]  # a phase, with its start and end by `time.perf_counter`


@dataclass
class Timing:
    """The times of one call to generate, by `time.perf_counter`."""

    requests: int
    started: float
    finished: list[float] = field(default_factory=list)  # of each group
    ended: float | None = None


class EngineTimeline:
    """The times of a client's calls to generate. One thread makes those, and another may read them."""

    def __init__(self) -> None:
        self._calls: deque[Timing] = deque(maxlen=64)
        self._busy: tuple[float, float | None] = 0.0, None  # the seconds of ended calls, and a running one's start
        self._busy_taken = 0.0

    @contextlib.contextmanager
    def generating(self, requests: int) -> Iterator[Timing]:
        """Time a call with this many requests."""
        self._calls.append(timing := Timing(requests, time.perf_counter()))
        before, _ = self._busy = self._busy[0], timing.started
        try:
            yield timing
        finally:
            timing.ended = time.perf_counter()
            self._busy = before + timing.ended - timing.started, None

    def take_busy_seconds(self) -> float:
        """Return for how long the servers have been generating since the last call."""
        (ended, started), taken = self._busy, self._busy_taken
        self._busy_taken = ended + (time.perf_counter() - started if started else 0)
        return self._busy_taken - taken

    def write(self, folder: Path, trainer: Sequence[Span], rollout_size: int, **details: object) -> None:
        """Write the step in which the trainer had these phases, if a rollout of `rollout_size` requests began in it."""
        start, end, calls = trainer[0][1], trainer[-1][2], list(self._calls)
        rollouts = [call for call in calls if call.requests == rollout_size]
        whole = next((call for call in reversed(rollouts) if call.ended and call.finished), None)
        if not (whole and rollouts[-1].started >= start):
            return

        def offset(moment: float | None) -> float:
            return round(min(max(moment or end, start), end) - start, 4)

        record = {
            "format": FORMAT,
            **details,
            "trainer": [[phase, offset(began), offset(ended)] for phase, began, ended in trainer],
            "engine": [[offset(call.started), offset(call.ended)] for call in calls if offset(call.ended)],
            "groups": [offset(moment) for call in calls for moment in call.finished if moment > start],
            "median_group": (statistics.median(whole.finished) - whole.started) / (whole.finished[-1] - whole.started),
        }
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / FILE) as draft:
            draft.write_text(json.dumps(record) + "\n", encoding="utf-8")
