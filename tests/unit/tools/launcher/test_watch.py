"""How a run ends, with small real processes that fail on cue in the places of doctor, server and trainer."""

import os
import signal
import socket
import sys

import psutil
import pytest

from swift_omni_grpo import Settings
from swift_omni_grpo.errors import ConfigError, Preempted, RecoveryFailed
from swift_omni_grpo.tools.launcher.plan import Command, LaunchPlan
from swift_omni_grpo.tools.launcher.watch import TrainingFailed, run_doctor, run_plan
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import is_alive

PRELUDE = """
import json, os, pathlib, subprocess, sys, time
from swift_omni_grpo.utils import notes
told, here = notes.Notes.of_launcher(), pathlib.Path(sys.argv[1])
subprocess.Popen(["sh", "-c", "sleep 99; true", sys.argv[1]], start_new_session=True)
def begin(): told.write(notes.OUTPUT_DIR, json.dumps([sys.argv[1], dict.fromkeys(notes.FOLLOWED, 0)]))
def add(name, **row):
    (here / name).parent.mkdir(exist_ok=True)
    print(json.dumps(row), file=open(here / name, "a"), flush=True)
def wait(condition):
    while not condition(): time.sleep(0.05)
"""
FOREVER = "time.sleep(99)"


@pytest.fixture
def command(tmp_path):
    yield lambda code: Command([sys.executable, "-c", PRELUDE + code, str(tmp_path)], dict(os.environ))
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if str(tmp_path) in (p.info["cmdline"] or ()) and is_alive(p)
    ]


@pytest.fixture
def run(command, tmp_path):
    def start(trainer, server=FOREVER, say=print, port=None, **settings):
        address = ("127.0.0.1", port or free_port())
        return run_plan(
            LaunchPlan(command(""), command(trainer), Settings(**settings), command(server), address), tmp_path, say
        )

    return start


def test_a_run_shows_its_steps_and_warnings_and_returns_its_result(run, tmp_path):
    said = []
    result = run(
        "begin(); print('[INFO:swift] noise\\n' + '[WARNING:swift] Flat rewards\\n' * 2)\n"
        "add('omni_grpo/events.jsonl', event='optimizations', ruled_out_by={'this': None, 'that': 'a flag'})\n"
        "(here / 'logging.jsonl').write_text('damaged\\n')\n"
        "add('logging.jsonl', reward=0.5, remaining_time='3s', **{'global_step/max_steps': '1/2'})\n"
        "add('logging.jsonl', train_runtime=9, **{'global_step/max_steps': '2/2'})\n"
        "add('logging.jsonl', last_model_checkpoint='/c')",
        say=said.append,
    )
    assert (result.output_dir, str(result.checkpoint), result.curve("reward")) == (tmp_path, "/c", ([1], [0.5]))
    assert "Optimizations:\n  on   this\n  off  that, because of a flag" in said
    assert said.count("warning: Flat rewards") == 1 and said[-1] == "step 1/2  reward 0.5  3s left"
    assert "noise" not in "".join(said) and said[-2].endswith("damaged")
    with pytest.raises(KeyError, match=r"No step logged 'rewrd'.*reward"):
        result.curve("rewrd")


def test_a_server_that_does_not_start_ends_the_waiting_trainer(run):
    with pytest.raises(RecoveryFailed, match=r"(?s)server is gone.*ValueError: no such model") as caught:
        run(FOREVER, server="raise ValueError('no such model')")
    assert "Traceback" not in str(caught.value) and "File " not in str(caught.value)


def test_when_the_supervisor_gives_up_the_trainer_may_save_first(run, tmp_path):
    trainer = "begin(); wait(lambda: told.read(notes.SERVER_GONE)); time.sleep(0.5)\n"
    with pytest.raises(RecoveryFailed, match=r"(?s)too many restarts.*Resume with it"):
        run(
            trainer + "told.write(notes.ERROR, 'Resume with it'); exit(1)",
            server="wait((here / 'loading').exists); exit('too many restarts')",
            say=lambda line: line.startswith("Loading") and (tmp_path / "loading").touch(),
        )


def test_but_not_for_ever(run, tmp_path):
    with pytest.raises(RecoveryFailed, match="server is gone"):
        run(
            "begin(); time.sleep(9999)",
            server="wait((here / 'loading').exists)",
            say=lambda line: line.startswith("Loading") and (tmp_path / "loading").touch(),
            watchdog_timeout=0.2,
            save_timeout=0.2,
        )


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ("told.write(notes.ERROR, 'cause'); told.write(notes.ERROR, 'effect'); exit(1)", r"failed\. cause\n"),
        ("begin(); add('omni_grpo/events.jsonl', event='stall', cause='Rank 1 froze'); exit(1)", "Rank 1 froze"),
        ("print('last words'); os.kill(os.getpid(), 9)", "(?s)code 137.*last words"),
    ],
)
def test_a_failed_trainer_takes_the_server_along_and_its_cause_is_given(run, trainer, message):
    with pytest.raises(TrainingFailed, match=message):
        run(trainer)


def test_a_trainer_that_fails_and_cannot_exit_is_ended(run, monkeypatch):
    monkeypatch.setattr("swift_omni_grpo.tools.launcher.watch._EXIT_GRACE", 0.2)
    with pytest.raises(TrainingFailed, match="no handshake"):
        run("told.write(notes.ERROR, 'no handshake'); time.sleep(9999)")


def test_an_interrupt_stops_everything(run):
    def interrupt(line):
        if line.startswith("Loading"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("begin(); " + FOREVER, say=interrupt)


def test_sigterm_is_passed_on_and_the_trainer_may_save(run):
    trainer = """
import signal
def save(*_):
    time.sleep(0.5); add('omni_grpo/events.jsonl', event='preempted', cause='Saved.', checkpoint='/c'); exit(143)
signal.signal(signal.SIGTERM, save); begin(); time.sleep(99)
"""
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Preempted, match=r"Saved\. Resume with --resume_from_checkpoint /c"):
        run(trainer, say=lambda line: line.startswith("Loading") and signal.raise_signal(signal.SIGTERM))
    assert signal.getsignal(signal.SIGTERM) is before


def test_anothers_server_on_the_port_is_never_trained_against(run):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(ConfigError, match="already in use"):
        run("begin()", port=other.getsockname()[1])


def test_the_doctors_errors_are_shown_and_stop_the_run(command, tmp_path):
    said = []
    with pytest.raises(ConfigError, match="--no-doctor"):
        run_doctor(command("exit('error [few-rows]')"), tmp_path, said.append)
    assert said == ["error [few-rows]"]
