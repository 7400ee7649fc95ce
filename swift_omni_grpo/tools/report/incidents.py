"""Works out a run's status, and puts its events into words."""

import time
from dataclasses import dataclass
from datetime import datetime, timezone

from swift_omni_grpo.rollout.sample_file import writer_is_alive
from swift_omni_grpo.tools.report.formatting import as_text, duration
from swift_omni_grpo.tools.report.records import Record, integer, number
from swift_omni_grpo.tools.report.stored_run import LOG, Run
from swift_omni_grpo.utils.checkpoints import how_to_resume
from swift_omni_grpo.utils.events import SIGTERM_FILE
from swift_omni_grpo.utils.wording import shorten

# Each kind's title and tone. A kind that is not here is shown by its own name.
_KINDS = {
    "fault": ("Server fault", "bad"),
    "reconnected": ("Recovered", "good"),
    "gave_up": ("Gave up", "bad"),
    "preempted": ("Pre-empted", "warn"),
    "stall": ("Stall", "bad"),
    "skipped_step": ("Skipped step", "bad"),
    "reward_failure": ("Reward failed", "warn"),
    "tool_failure": ("Tool failed", "warn"),
    "drift": ("Train-inference mismatch", "warn"),
    "replaced": ("Group replaced", "warn"),
    "unanswered": ("Unanswered in evaluation", "warn"),
    "left_out": ("Left out of evaluation", "warn"),
    "warning": ("Warning", "warn"),
}
_FATAL = ("gave_up", "stall", "preempted")
_MESSAGES = ("cause", "message", "reason")
_NOT_DETAILS = ("time", "format", "event", "step", "earlier", "traceback")
_QUIET = 900  # seconds without a line before a run is doubted, unless its lines come slowly anyway


class Incident:
    """One event of a run, in the words that the page shows."""

    def __init__(self, record: Record) -> None:
        self.kind = shorten(record.get("event"), 40)
        self.title, self.tone = _KINDS.get(self.kind, (self.kind.replace("_", " ").capitalize(), "plain"))
        self.step, self.time = step_of(record), utc(_seconds(record))
        said = next((key for key in _MESSAGES if record.get(key)), None)
        self.message = shorten(record[said], 800) if said else ""
        others = [key for key in record if key not in (*_NOT_DETAILS, said) and record[key] not in (None, [], "")]
        self.details = [(shorten(key, 40), as_text(record[key])) for key in others[:10]]
        self.traceback = shorten(record.get("traceback") or "", 3000)


@dataclass(frozen=True)
class Status:
    """How a run stands. `tone` is the CSS class that colours it."""

    title: str
    tone: str
    text: str


def step_of(record: Record) -> int | None:
    """Return an event's step as the training log numbers it.

    A record counts the steps finished before it, while the log numbers the step itself.
    """
    step = integer(record.get("step"))
    return None if step is None else step + (record.get("event") not in ("unanswered", "left_out", "preempted"))


def utc(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).strftime("%Y-%m-%d %H:%M:%S UTC") if seconds else ""


def status(run: Run) -> Status:
    """Return whether the run has finished, is running or has stopped, and why."""
    latest = run.train[-1] if run.train else {}
    if run.finished and not run.step:
        return Status("No step ran", "bad", "It ended without an error. Check that there are rows for a whole batch.")
    if run.finished:
        took = f" in {latest['elapsed_time']}" if "elapsed_time" in latest else ""
        return Status("Finished", "good", f"Trained to step {run.step:,}{'' if run.resumes else shorten(took, 30)}.")
    if fatal := _fatal_event(run):
        resume = f" {how_to_resume(str(fatal['checkpoint']))}" if fatal.get("checkpoint") else ""
        title, tone = _KINDS["preempted"] if fatal["event"] == "preempted" else ("Stopped by a fault", "bad")
        return Status(title, tone, Incident(fatal).message + shorten(resume, 500))
    if (trace := run.folder / "omni_grpo" / SIGTERM_FILE).is_file() and trace.stat().st_size:
        cause = f"SIGTERM came after step {run.step:,}, from a scheduler, an interrupt, or torchrun when a rank died."
        return Status("Pre-empted", "warn", f"{cause} With --enable_jit_checkpoint true it would have saved that step.")
    if run.ended:
        return Status("Stopped early", "bad", "An error or an interrupt ended it. The trainer's own output says which.")
    paths = [run.folder / LOG, run.folder / "args.json", *run.folder.glob("omni_grpo/*.jsonl")]
    written = max((path.stat().st_mtime for path in paths if path.exists()), default=run.folder.stat().st_mtime)
    age = max(time.time() - written, 0)
    last = f"It last wrote {duration(age)} ago."
    alive = writer_is_alive(run.samples[-1]) if run.samples else None
    if alive is False:
        return Status("Killed", "bad", f"Its process is gone and left no closing line, as when memory runs out. {last}")
    interval = run.train[-1]["step"] - run.train[-2]["step"] if len(run.train) > 1 else 0  # steps between log lines
    if age > max(_QUIET, 3 * interval * (number(latest.get("train_speed(s/it)")) or 0)):
        guess = "It left no closing line: it failed to start, was killed, or hangs."
        return Status("Silent", "warn", f"{'Its process is still there.' if alive else guess} {last}")
    left = latest.get("remaining_time")
    ahead = f" About {shorten(left, 30)} to go." if left else "" if run.train else " It has logged no step yet."
    return Status("Running" if alive else "Probably running", "live", last + ahead)


def _fatal_event(run: Run) -> Record | None:
    """Return the event that ended the run, unless the run has been resumed since in the same folder."""
    last = run.events[-1] if run.events else {}
    if last.get("event") not in _FATAL or last.get("earlier") or (integer(last.get("step")) or 0) < run.step:
        return None
    return None if run.samples and _seconds(run.samples[-1]) > _seconds(last) else last


def _seconds(record: Record) -> float:
    try:
        return max(datetime.fromisoformat(record["time"]).timestamp(), 0)
    except (KeyError, TypeError, ValueError, OverflowError):
        return 0
