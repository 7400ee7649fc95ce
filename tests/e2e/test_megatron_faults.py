"""Faults under real `megatron rlhf`: each is recovered, or ends every rank with its cause."""

import contextlib
import shlex
import sys

import psutil
import pytest

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.report import incidents
from swift_omni_grpo.tools.report.stored_run import load
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.processes import is_alive
from tests.support import media
from tests.support.megatron import LORA, OVERLAPPED, PP, TP_EP, MegatronTrainer
from tests.support.runs import COLOCATE, PLUGIN, PROBES, slow, wait_for

FAMILY = "qwen3_omni_moe"
DEADLINES = {"OMNI_GRPO_STALL_TIMEOUT": 15, "OMNI_GRPO_SYNC_TIMEOUT": 15}
LAUNCHER = [sys.executable, "-m", "swift_omni_grpo", "train"]


def resume_flags(text):
    """As the message gives them."""
    words = shlex.split(text.partition("Resume with ")[2].splitlines()[0])
    return {key.removeprefix("--"): value for key, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_a_worker_that_dies_in_a_rollout_and_then_freezes_in_a_sync(qwen3_server, videos, tmp_path):
    server = qwen3_server.ready()
    with MegatronTrainer.on(server, tmp_path, videos, env=DEADLINES, **TP_EP) as run:
        run.pause_after_rollout(1)
        run.pause_after_rollout(2)
        for where, how in [("generate", "kill"), ("load", "freeze")]:
            with run.paused():
                server.inject(where, how)
        run.finish().assert_on_policy([1, 2, 3])
    assert [event["phase"] for event in run.events("fault")] == ["rollout", "sync"]
    assert run.column("omni/recoveries") == [0, 1, 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [TP_EP, PP | {"truncation_strategy": "delete"}], ids=["TP and EP", "PP, delete"])
def test_bad_files_and_an_overlong_prompt_cost_their_groups(flags, miniature, kinds, tmp_path):
    bad = media.bad_videos(tmp_path)[:2]
    rows = [media.row("<video>Which?", videos=[path]) for path in bad] + [media.row("Long " * 500)]
    rows = media.write_rows(tmp_path / "rows.jsonl", rows + [kinds["video"], kinds["audio"], kinds["text"]] * 3)
    flags = COLOCATE | flags | {"dataset_shuffle": False, "num_generations": 4, "max_length": 4096}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, rows, **flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert sorted(record["file"] for record in run.quarantined) == sorted(bad)
    assert [event["kind"] for event in run.events("replaced")] == ["overlong"]
    for step in range(3):  # the one group lies on both ranks
        assert len({str(prompt) for rank in (0, 1) for prompt in run.rewarded(rank)[step]["prompts"]}) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [TP_EP, PP, {"ranks": 2}], ids=["TP and EP", "PP", "DP"])
def test_an_infinite_reward_and_an_infinite_gradient_on_one_rank(layout, miniature, videos, tmp_path):
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, global_batch_size=8, **COLOCATE | layout)
    run.inject("infinite-reward-rank-1-step-1")
    run.inject("pass-rank-1-step-2", "infinite gradient")
    run.finish()
    assert run.column("omni/non_finite_rewards") == [1, 0, 0] and run.column("omni/skipped_steps") == [0, 1, 1]
    for rank in (0, 1):
        assert [bool(run.recorded(step, rank)["changed"]) for step in (1, 2, 3)] == [True, False, True]
    assert max(run.column("omni/logprob_gap")) <= 1e-5
    (event,) = run.events("skipped_step")
    first_layer = 1 if layout is PP else 0  # of the rank that was hit
    assert event["step"] == 1 and event["rows"] and f"layers.{first_layer}." in event["modules"][0]["name"]


@pytest.mark.exhaustive
def test_without_the_gradient_guard_megatron_ends_the_run(miniature, videos, tmp_path):
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, env={"OMNI_GRPO_GRADIENT_GUARD": 0}, **COLOCATE)
    run.inject("pass-rank-0-step-2", "infinite gradient")
    assert run.fail().step_numbers == [1] and not run.events("skipped_step")


@pytest.mark.parametrize(
    "layout, fault, how, verdict",
    [
        slow(TP_EP, "reward-rank-1-step-2", "freeze", "Rank 1, in phase reward of step 2, has stopped answering"),
        slow(TP_EP, "pass-rank-0-step-2", "999", "All ranks are in phase forward"),
        slow(PP, "pass-rank-0-step-2", "999", "All ranks are in phase forward or backward"),
    ],
    ids=["frozen", "stalled in a pass", "a stalled stage"],
)
def test_a_stalled_rank_ends_all(layout, fault, how, verdict, miniature, videos, tmp_path):
    env = {"OMNI_GRPO_WATCHDOG_TIMEOUT": 20, "OMNI_GRPO_SYNC_TIMEOUT": 5}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, env=env, **COLOCATE | layout)
    run.inject(fault, how)
    (event,) = run.fail().events("stall")
    assert verdict in event["cause"] and "rank 0: phase" in run.log and "rank 1: phase" in run.log
    assert "suffer" in (run.output / "omni_grpo" / event["stacks"] / "rank-0.txt").read_text() or how == "freeze"


@pytest.mark.exhaustive
def test_a_stale_engine_stops_the_run(miniature, videos, tmp_path):
    """vLLM never gets the weights: the last stage measures it, and both ranks stop."""
    (plugin := tmp_path / "no_sync.py").write_text(
        "from swift_omni_grpo.weight_sync.sender import ColocatedEngine as Engine\n"
        "Engine.begin = Engine.send = Engine.commit = lambda *_: None\n"
    )
    flags = COLOCATE | PP | {"external_plugins": [PROBES, PLUGIN, str(plugin)], "train_iters": 8}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, **flags).fail()
    assert run.step_numbers == [1] and "too far off-policy to train on" in run.log


@pytest.mark.exhaustive
def test_other_tokens_stop_the_run(miniature, videos, tmp_path):
    env = {"OMNI_GRPO_EQUAL_INPUTS": 0}
    run = MegatronTrainer(tmp_path, miniature("qwen2_5_omni"), "qwen2_5_omni", videos, env=env, **COLOCATE).fail()
    assert not run.steps and "vLLM and the trainer have different tokens" in run.log


@pytest.mark.exhaustive
def test_pre_emption_under_the_launcher_and_a_resume(miniature, videos, tmp_path):
    server = recipes.with_server({"ENV": {}}, free_port(), free_port())
    options = TP_EP | {"no_save_optim": True, "train_iters": 500, "dataloader_num_workers": 1}
    first = options | {"env": server.pop("ENV"), "command": LAUNCHER} | server
    with MegatronTrainer(tmp_path / "first", miniature(FAMILY), FAMILY, videos, **first) as run:
        run.reach(2)
        processes = run.child.members()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_for(lambda: run.events("preempted"), 30, "the checkpoint")  # the grace time of Slurm and Kubernetes
        wait_for(lambda: not any(map(is_alive, processes)), 120, "the job's end")
        assert run.exit_code() == 143
    (event,) = run.events("preempted")
    step = run.step_numbers[-1]
    assert (event["step"], event["checkpoint"]) == (step, str(run.output / f"checkpoint-{step}"))
    assert incidents.status(load(run.output)).title == "Pre-empted"

    second = options | COLOCATE | resume_flags(run.log.rpartition("Pre-empted: ")[2])
    with MegatronTrainer(tmp_path / "second", miniature(FAMILY), FAMILY, videos, **second) as resumed:
        resumed.reach(2)
    assert resumed.step_numbers[:2] == [step + 1, step + 2] and max(resumed.column("omni/logprob_gap")) <= 1e-5
    assert [row["step"] for row in load(resumed.output).train][: step + 2] == list(range(1, step + 3))


@pytest.mark.parametrize("flags", [{}, slow(LORA | PP), slow(OVERLAPPED)], ids=["one", "LoRA, PP", "DP, overlapped"])
def test_sigterm_saves_and_the_run_resumes(flags, miniature, videos, tmp_path):
    flags = COLOCATE | flags | {"no_save_optim": True, "train_iters": 4}
    with MegatronTrainer(tmp_path / "first", miniature(FAMILY), FAMILY, videos, **flags) as run:
        run.inject("reward-rank-0-step-2", "terminate")
        assert run.finish().step_numbers == [1, 2]
    assert [event["checkpoint"] for event in run.events("preempted")] == [str(run.output / "checkpoint-2")]
    resumed = MegatronTrainer(tmp_path / "second", miniature(FAMILY), FAMILY, videos, **flags | resume_flags(run.log))
    assert resumed.finish().step_numbers == [3, 4] and max(resumed.column("omni/logprob_gap")) <= 1e-5
    assert [row["step"] for row in load(resumed.output).train] == [1, 2, 3, 4]


@pytest.mark.exhaustive
def test_a_resumed_run_takes_the_steps_of_an_unbroken_one(miniature, videos, tmp_path):
    """vLLM at TP 2 seeds each request, so the steps depend on the rows, the weights and the optimizer alone."""
    flags = COLOCATE | TP_EP | {"vllm_tensor_parallel_size": 2, "train_iters": 4}
    whole = MegatronTrainer(tmp_path / "whole", miniature(FAMILY), FAMILY, videos, **flags).finish()
    with MegatronTrainer(tmp_path / "first", miniature(FAMILY), FAMILY, videos, **flags) as run:
        run.inject("reward-rank-1-step-2", "terminate")
        run.finish()
    assert run.step_numbers == [1, 2]
    flags |= resume_flags(run.log)
    resumed = MegatronTrainer(tmp_path / "second", miniature(FAMILY), FAMILY, videos, **flags).finish()
    assert resumed.rewarded() == whole.rewarded()[2:]
    assert resumed.column("grad_norm") == pytest.approx(whole.column("grad_norm")[2:], rel=1e-4)
