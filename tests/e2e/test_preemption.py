"""SIGTERM, as Slurm sends it to every process of a job, and Kubernetes to the first."""

import contextlib
import json
import sys
import time

import psutil
import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.report import incidents
from swift_omni_grpo.tools.report.stored_run import load
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import is_alive, swift_command
from tests.support.runs import COLOCATE, Server, Trainer, wait_for

FAMILY = "qwen2_5_omni"
JIT = {"max_steps": 500, "dataloader_num_workers": 1, "save_only_model": True}
LAUNCHER = [sys.executable, "-m", "swift_omni_grpo", "train", "--no-doctor"]
GRACE = 30  # seconds that Slurm and Kubernetes give by default


def preempt(run, *others, everyone=True):
    processes = [process for owner in (*others, run) for process in owner.child.members()]
    for process in processes if everyone else psutil.Process(run.child.process.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    return processes


def assert_saved(run, processes):
    wait_for(lambda: not any(map(is_alive, processes)), GRACE, "the job's end")
    (event,) = run.events("preempted")
    step = run.step_numbers[-1]
    checkpoint = run.output / f"checkpoint-{step}"
    assert (event["step"], event["checkpoint"]) == (step, str(checkpoint))
    assert json.loads((checkpoint / "trainer_state.json").read_text())["global_step"] == step
    assert any(checkpoint.rglob("*optim*.pt")) and not (checkpoint / "checkpoint-is-incomplete.txt").exists()
    status = incidents.status(load(run.output))
    assert status.title == "Pre-empted" and f"after step {step}." in status.text and str(checkpoint) in status.text
    assert not run.events("gave_up")
    return step, str(checkpoint)


def launched(folder, model, videos, **flags):
    server = recipes.with_server({"ENV": {}}, free_port(), free_port())
    return Trainer(folder, model, FAMILY, videos, command=LAUNCHER, env=server.pop("ENV"), **server | flags)


def test_under_the_launcher_on_two_ranks_in_mid_rollout(miniature, videos, tmp_path):
    with launched(tmp_path, miniature(FAMILY), videos, ranks=2, **JIT) as run:
        run.reach(2)
        _, checkpoint = assert_saved(run, preempt(run))
        assert run.exit_code() == 143 and f"Resume with --resume_from_checkpoint {checkpoint}" in run.log


@pytest.mark.exhaustive
def test_the_launcher_passes_the_signal_on(miniature, videos, tmp_path):
    with launched(tmp_path, miniature(FAMILY), videos, **JIT) as run:
        run.reach(2)
        assert_saved(run, preempt(run, everyone=False))
        assert run.exit_code() == 143


@contextlib.contextmanager
def plain(folder, model, videos, **flags):
    """The shell stands for a job's script, which lasts until the scheduler ends it."""
    command = ["sh", "-c", 'trap "" TERM; env --default-signal=TERM "$@"; sleep 60', "sh", *swift_command("rlhf")]
    with Trainer(folder, model, FAMILY, videos, command=command, **flags) as run:
        run.reach(2)
        yield run


def without_the_shell(processes):
    return [process for process in processes if not is_alive(process) or process.name() != "sh"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [{}, {"ranks": 2, "deepspeed": "zero3"}], ids=["one", "zero3"])
def test_plain_swift_in_server_mode_and_a_resume(flags, miniature, videos, tmp_path):
    with Server(tmp_path / "server", miniature(FAMILY), FAMILY) as server:
        flags = flags | server.flags | JIT
        with plain(tmp_path / "first", server.model, videos, **flags) as run:
            server.inject("generate", 99)  # a rollout that would outlast the grace time
            wait_for(lambda: not server.armed("generate"), 60, "the rollout")
            step, checkpoint = assert_saved(run, without_the_shell(preempt(run, server)))
        server.child.stop()
        server.start()
        flags |= {"resume_from_checkpoint": checkpoint, "max_steps": step + 1}
        Trainer.on(server, tmp_path / "second", videos, **flags).finish().assert_on_policy([step + 1])


@pytest.mark.exhaustive
def test_plain_swift_in_colocate_mode_when_one_rank_alone_gets_the_signal(miniature, videos, tmp_path):
    with plain(tmp_path, miniature(FAMILY), videos, ranks=2, **COLOCATE | JIT) as run:
        processes = without_the_shell(run.child.members())
        next(process for process in processes if process.environ().get("RANK") == "1").terminate()
        assert_saved(run, processes)


@pytest.mark.exhaustive
def test_with_the_flag_off_the_report_says_so(miniature, videos, tmp_path):
    with plain(tmp_path, miniature(FAMILY), videos, max_steps=500, enable_jit_checkpoint=False) as run:
        assert incidents.status(load(run.output)).title == "Running"
        started, processes = time.monotonic(), without_the_shell(preempt(run))
        wait_for(lambda: not any(map(is_alive, processes)), GRACE, "the job's end")
        assert time.monotonic() - started < 10
    status = incidents.status(load(run.output))
    assert status.title == "Pre-empted" and f"after step {run.step_numbers[-1]}," in status.text
    assert "--enable_jit_checkpoint" in status.text and not list(run.output.glob("checkpoint-*"))
