"""The part of the watchdog that runs in a rank, and reports its phase to the monitor process in stall.py."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swift_omni_grpo.guards.stall import JOIN_TIME, MonitorConfig, RankState, folder_size
from swift_omni_grpo.utils.processes import start_helper
from swift_omni_grpo.utils.stacks import answer_stack_requests

if TYPE_CHECKING:
    from torch.distributed import Store

_MOST_SPANS = 20_000


class Watchdog:
    """Reports a rank's phases and progress. They may be reported at any time, and are monitored only in `watching`."""

    def __init__(self, rank: int) -> None:
        self._state = RankState(rank)
        self._lock = threading.Lock()
        self._monitor: subprocess.Popen[bytes] | None = None
        self._store: Any = None
        self._others: list[RankState] = []
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._since = time.perf_counter()
        self._spans: deque[tuple[str, float, float]] = deque(maxlen=_MOST_SPANS)

    def take_spans(self) -> list[tuple[str, float, float]]:
        """Return the phases since the last call in order, each with its start and end by `time.perf_counter`."""
        self._clock()
        spans, self._spans = self._spans, deque(maxlen=_MOST_SPANS)
        return list(spans)

    def take_seconds(self) -> dict[str, float]:
        """Return the time spent in each phase since the last call, excluding the phases nested in it."""
        self._clock()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def _clock(self) -> None:
        now, phase, spans = time.perf_counter(), self._state.phase, self._spans
        self._seconds[phase] += now - self._since
        spans.append((phase, spans.pop()[1] if spans and spans[-1][0] == phase else self._since, now))
        self._since = now

    def tick(self) -> None:
        """Report progress within a phase, or a wait that has a deadline of its own."""
        self._state.ticks += 1

    def enter(self, phase: str, step: int | None = None, folder: Path | None = None, *, together: bool = True) -> None:
        """Report that the rank has entered `phase`. See the method `phase` for `folder` and `together`."""
        self._clock()
        state = self._state
        state.phase, state.folder, state.phases = phase, str(folder or ""), state.phases + together
        state.ticks += not together
        state.step = state.step if step is None else step
        self._publish()

    @contextlib.contextmanager
    def phase(self, name: str, folder: Path | None = None, *, together: bool = True) -> Iterator[None]:
        """Report a phase for the duration of the context. Growth of `folder` counts as progress.

        Pass `together=False` for a phase that only some ranks enter, so that the others do not count as behind.
        """
        outer = self._state.phase
        self.enter(name, folder=folder, together=together)
        try:
            yield
        finally:
            self.enter(outer, together=together)

    def fail(self, error: str, can_save: bool) -> list[RankState]:
        """Tell the other ranks of this one's error. Return those that have failed too, after they had time to.

        Their watchdogs end the rest, which would wait in a collective.
        """
        self._state.error, self._state.can_save = error, can_save
        self._publish()
        give_up = time.monotonic() + 2 * JOIN_TIME
        while self._store and not (self._others and all(s.error for s in self._others)) and time.monotonic() < give_up:
            time.sleep(0.1)
        return [state for state in self._others if state.error]

    @contextlib.contextmanager
    def watching(
        self, config: MonitorConfig, store: "Store | None" = None, collectives: Callable[[], int] = int
    ) -> Iterator[None]:
        """Run the monitor process for the duration of the context.

        `store` is a torch.distributed store that all ranks share, so that they see each other's progress.
        """
        answer_stack_requests()
        command = [sys.executable, "-m", "swift_omni_grpo.guards.stall"]
        monitor = start_helper(command, stdin=subprocess.PIPE)
        assert monitor.stdin is not None
        monitor.stdin.write(json.dumps(asdict(config)).encode() + b"\n")
        # Clients of their own, where torch can make them: a store serves one caller at a time.
        connect = getattr(store, "clone", lambda: store)
        self._monitor, self._store, self._others, self._state.error = monitor, connect(), [], ""
        done = threading.Event()
        self.enter("setup")
        threading.Thread(target=self._beat, args=(config, collectives, done), name="watchdog", daemon=True).start()
        if store is not None:  # apart from the heartbeat: a frozen rank may be the one that serves the store
            threading.Thread(target=self._relay, args=(config, connect(), done), name="ranks", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with self._lock:
                self._monitor = None
            monitor.communicate(b"null\n")

    def _beat(self, config: MonitorConfig, collectives: Callable[[], int], done: threading.Event) -> None:
        while not done.wait(config.interval):
            state = self._state
            state.beats, state.collectives, state.written = state.beats + 1, collectives(), folder_size(state.folder)
            self._publish()

    def _relay(self, config: MonitorConfig, store: "Store", done: threading.Event) -> None:
        keys = [_key(rank) for rank in range(config.world_size) if rank != config.rank]
        while not done.wait(config.interval):
            if store.check(keys):
                others = [json.loads(value) for value in store.multi_get(keys)]
                self._others = [RankState(**state) for state in others]
                with self._lock:
                    self._tell(others)

    def _publish(self) -> None:
        with self._lock:
            own = asdict(self._state)
            if self._tell([own]) and self._store is not None:
                self._store.set(_key(own["rank"]), json.dumps(own))  # which waits for no reply

    def _tell(self, states: list[dict[str, Any]]) -> bool:
        """Send `states` to the monitor process, and return whether there is one."""
        if self._monitor is None or self._monitor.stdin is None:
            return False
        self._monitor.stdin.write(json.dumps(states).encode() + b"\n")
        self._monitor.stdin.flush()
        return True


def _key(rank: int) -> str:
    return f"omni_grpo/watchdog/{rank}"
