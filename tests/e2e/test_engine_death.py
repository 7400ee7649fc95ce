"""A vLLM worker that is killed at any instant costs no step."""

import random
import time

import pytest

from swift_omni_grpo.utils.processes import is_alive
from tests.support.runs import PROCESSES_AS_ON_A_GPU, Server, Trainer, wait_for

FAMILY = "qwen3_omni_moe"
DEADLINES = {"OMNI_GRPO_SYNC_TIMEOUT": 30}
FAULTS = {"begin": "call-begin", "bucket": "call-bucket", "commit": "call-commit", "generate": "generate"}


def kill_in_each(calls, server, folder, videos):
    run = Trainer.on(server, folder, videos, env=DEADLINES, max_steps=len(calls) + 1)
    run.pause_after_rollout(1)
    for step, call in enumerate(calls, 1):
        with run.paused():
            run.pause_after_rollout(step + 1) if step < len(calls) else None
            if call == "idle":
                server.worker().kill()
                wait_for(lambda: server.health() != 200, 60, "the server to notice")
            else:
                server.inject(FAULTS[call], "kill")
        wait_for(lambda step=step: len(run.steps) >= step or not run.running, 60, "the step")
    run.finish().assert_on_policy(range(1, len(calls) + 2))
    expected = [(step, "rollout" if call == "generate" else "sync") for step, call in enumerate(calls, 1)]
    assert [(event["step"], event["phase"]) for event in run.events("fault")] == expected


@pytest.mark.xdist_group("qwen3")
def test_killed_as_a_sync_begins(qwen3_server, videos, tmp_path):
    kill_in_each(["begin"], qwen3_server, tmp_path, videos)


@pytest.fixture
def server(miniature, tmp_path, request):
    flags = {"vllm_use_async_engine": True} if getattr(request, "param", None) == "async" else {}
    model, env = miniature(FAMILY), PROCESSES_AS_ON_A_GPU | {"OMNI_GRPO_MAX_RESTARTS": 9}
    with Server(tmp_path / "server", model, FAMILY, supervised=True, env=env, **flags) as server:
        yield server


@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("server", "calls"),
    [("plain", ["bucket", "commit", "idle"]), ("async", ["begin", "generate"])],
    indirect=["server"],
)
def test_killed_in_each_call(server, calls, videos, tmp_path):
    """test_megatron_faults.py kills the plain engine in a rollout."""
    kill_in_each(calls, server, tmp_path, videos)


@pytest.mark.exhaustive
@pytest.mark.timeout(1500)
def test_killed_at_five_random_instants(server, videos, tmp_path):
    """Each instant lies within a step's time of a step's end. The run is long enough to outlast them."""
    draw, steps = random.Random(0), 40
    run = Trainer.on(server, tmp_path, videos, env=DEADLINES, max_steps=steps)
    for kills in range(5):
        run.reach(len(run.steps) + 2)
        worker = server.worker()
        seconds = sum(value for name, value in run.steps[-1].items() if name.startswith("omni/seconds/"))
        time.sleep(draw.uniform(0, seconds))
        worker.kill()
        wait_for(lambda kills=kills: len(run.events("reconnected")) > kills or not run.running, 400, "the recovery")
        assert not is_alive(worker)
    run.finish().assert_on_policy(range(1, steps + 1))
    assert run.column("omni/recoveries")[-1] == 5
