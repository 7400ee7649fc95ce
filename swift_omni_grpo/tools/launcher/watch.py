"""Runs a plan's processes. Whatever ends the run, none of them outlives it."""

import contextlib
import secrets
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from swift_omni_grpo.errors import ConfigError, OmniGRPOError, Preempted, RecoveryFailed
from swift_omni_grpo.server.from_recipe import is_loopback
from swift_omni_grpo.tools.launcher.plan import Command, LaunchPlan
from swift_omni_grpo.tools.launcher.progress import Progress, Result
from swift_omni_grpo.utils import notes
from swift_omni_grpo.utils.checkpoints import how_to_resume
from swift_omni_grpo.utils.ports import listen
from swift_omni_grpo.utils.processes import Child, log_tail

Say = Callable[[str], None]
_TAKEN = "Choose another vllm_server_port; or, to use a server that is there, set OMNI_GRPO_SERVER_DEVICES to nothing."
_POLL = 0.2
_EXIT_GRACE = 60.0  # for a trainer that has failed: a thread stuck in torch or NCCL can block its exit


class TrainingFailed(OmniGRPOError):
    """The trainer ended with an error."""


def run_doctor(doctor: Command, logs: Path, say: Say) -> None:
    """Run the doctor's command, show its output, and raise ConfigError if it found errors."""
    log = None if sys.stdout.isatty() else logs / "doctor.log"  # a terminal gets its progress bar
    with Child(doctor.words, env=doctor.environ, log=log) as child:
        code = child.process.wait()
    if log:
        say(log.read_text(errors="replace").strip())
    if code:
        raise ConfigError("The doctor found errors, so nothing was started. --no-doctor, or doctor=False, skips it.")


def run_plan(plan: LaunchPlan, logs: Path, say: Say, verbose: bool = False) -> Result:
    """Start the server and the trainer, show their progress, and return the result or raise the cause of failure."""
    log, server_log = logs / "train.log", logs / "rollout.log"
    time_to_save = plan.settings.watchdog_deadline + plan.settings.save_timeout
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".notes-", dir=logs))
        messages, server, key = notes.Notes(folder), None, _own_key(plan)
        if plan.server and plan.address:
            # Else the trainer would attach to whichever server holds the port, and overwrite its weights.
            listen(*plan.address, _TAKEN).close()
            say(f"Starting the server on {plan.address[0]}:{plan.address[1]}. Its log is {server_log}")
            server = stack.enter_context(_start(plan.server, server_log, **key))
        # At once: the trainer waits for the server by itself, and their imports overlap.
        say(f"Starting the trainer. Its log is {log}")
        trainer = stack.enter_context(_start(plan.trainer, log, **key, **{notes.FOLDER: folder}))
        # Kubernetes signals this process alone, and Slurm all processes. Either way the trainer gets time to save.
        if threading.current_thread() is threading.main_thread():
            handler = signal.signal(signal.SIGTERM, lambda *_: trainer.preempt())
            stack.callback(signal.signal, signal.SIGTERM, handler or signal.SIG_DFL)
        progress, give_up = Progress(log, messages, say, verbose), float("inf")
        while (code := trainer.process.poll()) is None and time.monotonic() < give_up:
            progress.show()
            if trainer.is_preempted:
                give_up = min(give_up, time.monotonic() + time_to_save)
            elif server and server.process.poll() is not None and not messages.read(notes.SERVER_GONE):
                messages.write(notes.SERVER_GONE, "Its supervisor has given up")
                # A trainer at work finds the note at its next rollout, and saves a checkpoint.
                give_up = min(give_up, time.monotonic() + (time_to_save if progress.result else 0))
            if messages.read(notes.ERROR):
                give_up = min(give_up, time.monotonic() + _EXIT_GRACE)
            time.sleep(_POLL)
        progress.show()
        last = progress.last_event
        if last.get("event") == "preempted":
            resume = f" {how_to_resume(last['checkpoint'])}" if last["checkpoint"] else ""
            raise Preempted(f"Pre-empted: {last['cause']}{resume}")
        if code == 0 and progress.result:
            return progress.result
        error = last.get("cause") or messages.read(notes.ERROR)
        if trainer.is_preempted:
            raise Preempted(f"Pre-empted, with no new checkpoint. {error or ''}".strip())
        if messages.read(notes.SERVER_GONE):
            ended = f"The server is gone, so the trainer was ended. The end of {server_log}:\n{log_tail(server_log)}"
            raise RecoveryFailed(f"{ended}\n\n{error}" if error else ended)
        if error:
            raise TrainingFailed(f"The trainer failed. {error}\nIts whole log is {log}")
        raise TrainingFailed(f"The trainer ended with code {code}. The end of {log}:\n{log_tail(log)}")


def _own_key(plan: LaunchPlan) -> dict[str, str]:
    """Make up a key for a server off loopback that has none, if its trainer runs on this machine alone."""
    alone = plan.trainer.environ.get("NNODES", "1") == "1"
    if plan.address and alone and not (plan.settings.api_key or is_loopback(plan.address[0])):
        return {"OMNI_GRPO_API_KEY": secrets.token_hex()}
    return {}


def _start(command: Command, log: Path, **variables: str) -> Child:
    """Start a command with further variables, and with its output in an emptied `log`."""
    log.write_bytes(b"")
    return Child(command.words, env=command.environ | variables | {"PYTHONUNBUFFERED": "1"}, log=log)
