"""The watchdog's monitor process, which runs beside each rank and ends the run when it stalls.

It needs nothing from its rank, which may be frozen or hold the GIL. A stall is a deadline passing without progress on
any rank, so a rank may wait for as long as another one works.
"""

import contextlib
import functools
import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from swift_omni_grpo.errors import OmniGRPOError
from swift_omni_grpo.guards import flight_recorder
from swift_omni_grpo.rollout.connection import Connection
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.utils.events import EventLog
from swift_omni_grpo.utils.files import write_whole
from swift_omni_grpo.utils.processes import descendants, is_alive, kill_all
from swift_omni_grpo.utils.stacks import read_stacks

JOIN_TIME = 5.0  # for a rank to reach the error that another has
_REPORT_TIME = 6.0  # from the first alarm until the ranks are ended


@dataclass
class MonitorConfig:
    """The configuration that a rank sends to its monitor process."""

    rank: int
    world_size: int
    pid: int
    folder: str  # for this run's stall report; the same on all ranks
    deadline: float
    longer: dict[str, float] = field(default_factory=dict)  # deadlines of particular phases
    servers: list[str] = field(default_factory=list)

    @property
    def interval(self) -> float:
        return min(self.deadline / 20, 2.0)


@dataclass
class RankState:
    """One rank's progress, as it is reported to the monitor processes."""

    rank: int
    phase: str = "setup"
    step: int = 0
    phases: int = 0  # entered so far
    ticks: int = 0
    collectives: int = 0
    beats: int = 0
    folder: str = ""
    written: int = 0
    silent: bool = False  # its heartbeat has stopped
    error: str = ""  # with which it has left the training loop
    can_save: bool = False  # in spite of that error


def folder_size(folder: str) -> int:
    total = 0
    for root, _, names in os.walk(folder) if folder else ():
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # renamed since the listing
                total += os.stat(os.path.join(root, name)).st_size
    return total


def verdict(states: list[RankState]) -> str:
    """Return a sentence naming the ranks at fault: those that stopped reporting, else those furthest behind."""
    if silent := [state for state in states if state.silent]:
        return f"{_named(silent)} has stopped answering: it is frozen, or a thread holds the GIL."
    least = min((state.phases, state.collectives) for state in states)
    behind = [state for state in states if (state.phases, state.collectives) == least]
    if len(behind) < len(states):
        return f"{_named(behind)} is behind, and the other ranks are waiting for it."
    phases = " or ".join(dict.fromkeys(state.phase for state in states))
    return f"{_named(behind)} is stuck." if len(states) == 1 else f"All ranks are in phase {phases}."


def _named(states: list[RankState]) -> str:
    return " and ".join(f"Rank {state.rank}, in phase {state.phase} of step {state.step + 1}," for state in states)


class Monitor:
    """The monitor process's main loop, which ends its rank after a stall or after another rank's failure."""

    def __init__(self, config: MonitorConfig, settings: Settings) -> None:
        self._config, self._settings, self._folder = config, settings, Path(config.folder)
        self._process = psutil.Process(config.pid)
        self._states = {config.rank: RankState(config.rank)}
        self._last_seen = {config.rank: 0.0}
        self._now, self._looked = 0.0, time.monotonic()

    def run(self, reports: "queue.Queue[list[dict] | None]") -> None:
        """Read `reports` until the rank ends or sends None, or until the rank has to be ended."""
        progress: object = None
        progressed = joined = 0.0
        while is_alive(self._process):
            with contextlib.suppress(queue.Empty):
                report = reports.get(timeout=min(self._config.interval, 0.5))
                if report is None:
                    return
                self._note([RankState(**state) for state in report])
            self._advance_clock()
            own = self._states[self._config.rank]
            marks = [(state.phases, state.ticks, state.written) for state in self._states.values()]
            if progress != (progress := (marks, folder_size(own.folder))):
                progressed = self._now
            deadline = max(self._config.longer.get(s.phase, self._config.deadline) for s in self._states.values())
            if self._now - progressed > deadline or self._folder.exists():
                return self._end_rank(functools.partial(self._report_stall, deadline))
            failed = [state for state in self._states.values() if state.error]
            if own.error or not failed:
                joined = self._now
            elif self._now - joined > JOIN_TIME:
                return self._end_rank(functools.partial(self._report_failure, failed[0]))

    def _end_rank(self, report: Callable[[], None]) -> None:
        """Run `report`, and then kill the rank and its descendants, even if that raised."""
        try:
            report()
        finally:
            kill_all([self._process, *(p for p in descendants(self._config.pid) if p.pid != os.getpid())])

    def _report_failure(self, failed: RankState) -> None:
        """Say that this rank is still at work, or waits in a collective, after another has failed."""
        cause = f"Rank {failed.rank} has failed in step {failed.step + 1}, with {failed.error}"
        sys.stderr.write(f"swift-omni-grpo: rank {self._config.rank} is being ended. {cause}\n")
        events = EventLog(self._folder.parent, writes=self._config.rank == 0)
        events.record("gave_up", step=failed.step, cause=cause, checkpoint=None)

    def _advance_clock(self) -> None:
        """Advance the clock, leaving out time in which this process did not run either, as in a suspended job."""
        last, self._looked = self._looked, time.monotonic()
        self._now += min(self._looked - last, 4 * self._config.interval)

    def _note(self, states: list[RankState]) -> None:
        for state in states:
            if state != self._states.get(state.rank):
                self._states[state.rank], self._last_seen[state.rank] = state, self._now

    def _report_stall(self, deadline: float) -> None:
        """Write this rank's part of the stall report, and wait for the summary."""
        config, end = self._config, time.monotonic() + _REPORT_TIME
        first = self._claim()
        for rank, state in self._states.items():
            state.silent = self._now - self._last_seen[rank] > 10 * config.interval
        own = self._states[config.rank]
        stacks = read_stacks(config.pid, doomed=True)
        (self._folder / f"rank-{config.rank}.txt").write_text(f"Phase {own.phase}\n\n{stacks}")
        write_whole(self._folder / f"rank-{config.rank}.json", [json.dumps({"format": 1, **asdict(own)})])
        self._dump_servers()
        flight_recorder.dump(config.rank, self._folder)
        if first:
            self._summarise(deadline, end - 2)
        # Our rank's death ends the others, whose watchdogs may still be writing.
        while time.monotonic() < end and not (self._folder / "summary.txt").exists():
            time.sleep(0.1)

    def _claim(self) -> bool:
        """Create the report's folder, and return whether this process was the first to, and so writes the summary.

        The folder's appearance also raises the alarm on the other ranks.
        """
        try:
            self._folder.mkdir(parents=True)
        except FileExistsError:
            return False
        return True

    def _dump_servers(self) -> None:
        for index, url in enumerate(self._config.servers):
            try:
                stacks = Connection(url, self._settings).stacks(patience=3)
            except OmniGRPOError as error:
                stacks = f"{error}\n"
            (self._folder / f"server-{index}.txt").write_text(stacks)

    def _summarise(self, deadline: float, until: float) -> None:
        config = self._config
        while time.monotonic() < until and len(list(self._folder.glob("rank-*.json"))) < config.world_size:
            time.sleep(0.1)
        if self._states[config.rank].silent:  # then it has told us nothing about the others either
            for rank, state in self._states.items():
                state.silent = rank == config.rank
        for path in self._folder.glob("rank-*.json"):
            fields = {name: value for name, value in json.loads(path.read_text()).items() if name != "format"}
            self._states[fields["rank"]] = RankState(**fields)
        states = [self._states[rank] for rank in sorted(self._states)]
        cause = verdict(states)
        summary = (
            f"swift-omni-grpo: no rank has made progress for {deadline:g} s, so all are being ended. {cause}\n"
            + "".join(f"  rank {s.rank}: phase {s.phase}, step {s.step + 1}\n" for s in states)
            + f"Stacks are in {self._folder}. If this phase is just slow, raise OMNI_GRPO_WATCHDOG_TIMEOUT "
            "(OMNI_GRPO_SAVE_TIMEOUT for a save).\n"
        )
        sys.stderr.write(summary)
        EventLog(self._folder.parent).record("stall", step=states[0].step, cause=cause, stacks=self._folder.name)
        time.sleep(1)  # for the servers' stacks, which their client's watchdog is fetching
        write_whole(self._folder / "summary.txt", [summary])


def main() -> None:
    config = MonitorConfig(**json.loads(sys.stdin.readline()))
    reports: queue.Queue[list[dict] | None] = queue.Queue()

    def read() -> None:
        for line in sys.stdin:
            if line.endswith("\n"):
                reports.put(json.loads(line))
        reports.put(None)

    threading.Thread(target=read, daemon=True).start()
    Monitor(config, Settings.load()).run(reports)
    os._exit(0)  # the reader may hold stdin's lock


if __name__ == "__main__":
    main()
