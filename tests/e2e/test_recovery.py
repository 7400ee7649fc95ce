"""Faults of the server and of single prompts end in recovery, or in a prompt exit that says why."""

import os
import time

import pytest
import requests

from swift_omni_grpo.utils.processes import is_alive
from tests.support import media
from tests.support.proxy import Proxy
from tests.support.runs import GAP, LORA, Server, Trainer, read_lines, wait_for

on_qwen3 = pytest.mark.xdist_group("qwen3")
SHORT = {"OMNI_GRPO_STALL_TIMEOUT": 6, "OMNI_GRPO_SYNC_TIMEOUT": 6, "OMNI_GRPO_WATCHDOG_TIMEOUT": 60}
TILDE = 93  # in the miniature's vocabulary


@pytest.mark.exhaustive
@on_qwen3
def test_a_frozen_worker_is_replaced_and_lora_gets_its_base_again(qwen3_server, videos, tmp_path):
    server = qwen3_server.ready()
    run = Trainer.on(server, tmp_path, videos, env=SHORT, max_steps=4, **LORA)
    run.pause_after_rollout(2)
    with run.paused():
        old = server.child.members()
        front, worker = server.front(), server.worker()
        server.inject("generate", "freeze")
    engine = wait_for(lambda: (e := server.status()["engines"][0])["phase"] == "generate" and e, 60, "generation")
    assert len(engine["unfinished"]) == 4 and engine["unfinished"][0]["media"][0].endswith(".mp4")
    wait_for(lambda: server.health() == 503, 60, "a failing /health")

    run.finish().assert_on_policy([1, 2, 3, 4])
    (fault,) = run.events("fault")
    assert (fault["step"], fault["phase"]) == (2, "rollout") and "The engine is stuck" in fault["cause"]
    assert run.column("omni/recoveries") == [0, 0, 1, 1]
    sent = run.column("omni/sync_bytes")
    assert sent[2] > sent[0] / 2 > sent[3], "step 3 is the mean of a partial sync and a full one"
    assert not is_alive(front) and not is_alive(worker) and len(server.child.members()) <= len(old)


@on_qwen3
def test_stuck_overlong_and_unreadable_prompts_cost_their_groups_only(qwen3_server, kinds, tmp_path):
    """Two ranks, with each group spread over both."""
    files = media.bad_videos(tmp_path)
    bad = [media.row("Stuck ~"), media.row("Long " * 500), *(media.row("<video>?", videos=[file]) for file in files)]
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["text"], kinds["video"], *bad])
    server = qwen3_server.ready()
    server.inject("never-admit", TILDE)
    boot = server.status()["boot"]
    flags = {"num_generations": 4, "per_device_train_batch_size": 6, "max_steps": 6}
    try:
        run = Trainer.on(server, tmp_path, rows, ranks=2, env=SHORT | {"OMNI_GRPO_DECODE_TIMEOUT": 6}, **flags).finish()
    finally:
        server.disarm("never-admit")
    run.assert_on_policy(range(1, 7))
    replaced = {event["row"][:14]: event for event in run.events("replaced")}
    assert len(run.events("replaced")) == 2, "each is waited for once, though it comes up in two epochs"
    assert "gave it no token" in replaced["the row 'Stuck"]["cause"]
    assert "--vllm_max_model_len 2048" in replaced["the row 'Long "]["cause"]
    assert sorted(record["file"] for record in run.quarantined) == sorted(files)
    assert sum(run.column("omni/decodes")) <= len(files) + 1, "two ranks and a server share each decode"
    assert sum(run.column("omni/replaced_groups")) >= 14 and server.status()["boot"] == boot
    for first, second in zip(run.rewarded(0), run.rewarded(1), strict=True):
        prompts = first["prompts"] + second["prompts"]
        assert all(prompt == prompts[index // 4 * 4] for index, prompt in enumerate(prompts))


@pytest.mark.exhaustive
@on_qwen3
def test_slow_work_and_a_dropped_connection_raise_no_alarm(qwen3_server, miniature, videos, tmp_path):
    """The rollout lasts five stall deadlines, and the save longer than the watchdog's; rank 1 just waits."""
    server = qwen3_server.ready()
    env = {"OMNI_GRPO_STALL_TIMEOUT": 5, "OMNI_GRPO_WATCHDOG_TIMEOUT": 15}
    flags = {"val_dataset": [str(videos)], "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}
    flags |= {"save_strategy": "steps", "save_steps": 3, "per_device_train_batch_size": 2, "max_completion_length": 14}
    talker = miniature(server.family, favoured=tuple("ABCD"))  # never stops early; the sync puts it on the server
    with Proxy(server.port) as proxy:
        flags |= server.flags | {"vllm_server_port": proxy.port}
        run = Trainer(tmp_path, talker, server.family, videos, ranks=2, env=env, **flags)
        run.inject("save-rank-0", 18)
        run.pause_after_rollout(1)
        with run.paused():
            proxy.drop_silently()
            server.inject("every-token", 2)
            run.pause_after_rollout(2)
        started, answers = time.monotonic(), []
        wait_for(lambda: answers.append(server.health()) or run.armed("paused") or not run.running, 200, "the rollout")
        with run.paused():
            server.disarm("every-token")
        assert time.monotonic() - started > 25 and set(answers) == {200}
        run.finish().assert_on_policy([1, 2, 3])
    assert not run.events("fault") and not run.events("stall") and not run.armed("save-rank-0")
    assert "eval_reward" in (run.output / "logging.jsonl").read_text()


@pytest.mark.exhaustive
@on_qwen3
def test_a_new_trainer_attaches_after_one_died_in_mid_sync(qwen3_server, videos, tmp_path):
    first = Trainer.on(qwen3_server, tmp_path / "first", videos)
    first.inject("mid-sync", "kill")
    first.fail()
    assert not first.armed("mid-sync")

    # This one generates asynchronously, and its very first batch has a bad file and an overlong prompt.
    bad = [media.row("<video>?", videos=["gone.mp4"]), media.row("Long " * 500)]
    rows = media.write_rows(tmp_path / "rows.jsonl", [*bad, *read_lines(videos)])
    flags = {"async_generate": True, "dataset_shuffle": False, "train_dataloader_shuffle": False}
    second = Trainer.on(qwen3_server, tmp_path / "second", rows, **flags).finish()
    assert len(second.steps) == 3 and second.column("omni/logprob_gap")[0] < 1e-4
    assert len(second.quarantined) == len(second.events("replaced")) == 1
    assert {prompt[0] for rollout in second.rewarded() for prompt in rollout["prompts"]} == {"<video>Which?"}


@pytest.mark.exhaustive
def test_a_plain_server_restarted_by_hand_and_then_lost_for_good(miniature, videos, tmp_path):
    """With an API key, and with LoRA served by vLLM, where a later sync carries the adapter alone."""
    family = "qwen2_5_omni"
    (netrc := tmp_path / "netrc").write_text("machine 127.0.0.1 login omni password sesame")
    env = {"NETRC": str(netrc), "OMNI_GRPO_API_KEY": "sesame", "OMNI_GRPO_RECOVERY_TIMEOUT": 15}
    flags = LORA | {"max_steps": 9, "save_only_model": True}
    with Server(tmp_path / "server", miniature(family), family, api_key="sesame", vllm_enable_lora=True) as server:
        run = Trainer.on(server, tmp_path, videos, env=env, **flags)
        run.pause_after_rollout(1)
        with run.paused():
            for route in ("omni/status", "omni/stacks", "omni/calls/1", "get_world_size/"):
                assert requests.get(f"{server.url}/{route}", timeout=5).status_code == 401
            server.child.stop()
            server.start()
            server.ready()
            run.pause_after_rollout(3)
        with run.paused():
            server.worker().kill()
        run.fail()
        assert server.health() == 503 and "is dead" in server.status()["reason"]
    assert len(run.steps) == 3 and max(run.column(GAP)) < 1e-2  # vLLM holds an adapter in half precision
    sent = run.column("omni/sync_bytes")
    assert sent[0] == sent[1] > 10 * sent[2]
    assert [(event["step"], event["phase"]) for event in run.events("fault")] == [(1, "sync"), (3, "sync")]
    checkpoint = run.output / "checkpoint-3"
    assert "OMNI_GRPO_RECOVERY_TIMEOUT" in run.log and f"Resume with --resume_from_checkpoint {checkpoint}" in run.log
    assert {"adapter_model.safetensors", "optimizer.pt", "trainer_state.json"} <= set(os.listdir(checkpoint))
