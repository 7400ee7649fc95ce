"""The server streams groups, and the trainer scores and trains on the first while the last are still being sampled."""

import time
from pathlib import Path

import pytest
import requests

from swift_omni_grpo.tools.report.page import write_report
from tests.e2e.test_safe_defaults import questions
from tests.support import media
from tests.support.report import text_of
from tests.support.runs import LORA, PLUGIN, PROBES, Server, Trainer, read_lines, slow, wait_for

on_qwen3 = pytest.mark.xdist_group("qwen3")
QWEN3 = "qwen3_omni_moe"
IN_ORDER = {"dataset_shuffle": False, "train_dataloader_shuffle": False}
FOUR_PARTS = IN_ORDER | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
TWICE = {"external_plugins": [PROBES, PLUGIN, str(Path(PROBES).with_name("overlap.py"))], "learning_rate": 0.0}
TWICE |= {"reward_funcs": ["by_content", "by_length"], "max_steps": 6, "max_completion_length": 12, "beta": 0.04}
TIMES = ("seconds", "idle", "time", "speed", "step", "epoch", "memory", "sync", "recoveries")


@on_qwen3
@pytest.mark.parametrize(
    "flags",
    [
        {"ranks": 2, "deepspeed": "zero3"},
        slow({}),
        slow({"ranks": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "beta": 0.0} | LORA),
        slow({"ranks": 2, "deepspeed": "zero2", "kl_in_reward": True}),
        slow({"reward_funcs": ["often_tied"], "beta": 0.0, "log_rollout_offpolicy_metrics": False}),
        slow({"ranks": 2, "deepspeed": "zero3", "lora_dropout": 0.0, "tuner_type": "lora"}),
    ],
    ids=["zero3", "one rank", "DDP, singly, LoRA", "zero2", "a first part of zero variance", "zero3, LoRA"],
)
def test_gradients_and_metrics_equal_those_without_overlap(flags, qwen3_server, tmp_path):
    """For GRPO, DAPO and GSPO. The slow groups stand at other places on each rank."""
    names = ["Slow Hard 0", "Q1", "Slow 2", "Q3", "Q4", "Q5", "Q6", "Slow 7"][: 4 * flags.get("ranks", 1)]
    flags = FOUR_PARTS | TWICE | flags | {"learning_rate": 0.0, "log_completions": True}
    run = Trainer.on(qwen3_server.ready(), tmp_path, questions(tmp_path / "rows.jsonl", *names), **flags).finish()

    differences = read_lines(tmp_path / "differences-0.jsonl")
    assert len(differences) == 3 and max(one["gradients"] for one in differences) <= 1e-4, differences
    assert [one["scale"] < 0.9 for one in differences] == [False, True, False], "only DAPO's loss is corrected"
    tables = read_lines(run.output / "completions.jsonl")
    for step in (0, 2, 4):
        ours, plain = ({k: v for k, v in one.items() if not any(map(k.count, TIMES))} for one in run.steps[step:][:2])
        assert ours == pytest.approx(plain, rel=1e-3, abs=1e-5) and ours["grad_norm"] > 0
        assert tables[step] | {"step": 0} == tables[step + 1] | {"step": 0} or flags.get("kl_in_reward")
    assert max(run.column("omni/logprob_gap")) <= 1e-4


@on_qwen3
@pytest.mark.exhaustive
def test_bad_rows_a_dead_engine_and_a_pre_emption_lose_no_row(qwen3_server, tmp_path):
    server = qwen3_server.ready()
    rows = [media.row(f"Q{number}") for number in range(40)]
    rows[1], rows[6] = media.row("Long " * 500), media.row("<video>?", videos=["gone.mp4"])
    flags = FOUR_PARTS | {"ranks": 2, "deepspeed": "zero3", "beta": 0.04, "max_steps": 5}
    run = Trainer.on(server, tmp_path, media.write_rows(tmp_path / "rows.jsonl", rows), **flags)
    run.inject("pass-rank-0-step-1", "pause")
    run.inject("pass-rank-1-step-4", "terminate")
    with run.paused():  # the engine dies as the replacement is sampled, so the weights are sent in the middle of a step
        wait_for(lambda: not server.status()["engines"][0]["unfinished"], 60, "the first rollout's end")
        server.inject("generate", "kill")
    run.exit_code()

    assert len(run.events("replaced")) == len(run.quarantined) == len(run.events("fault")) == 1
    assert run.column("omni/replaced_groups") == [2, 0, 0] and run.events("preempted")[0]["step"] == 3
    run.assert_on_policy([1, 2, 3])
    for step in (1, 2):
        scored = [prompt[0] for rank in (0, 1) for prompt in run.rewarded(rank)[step]["prompts"]]
        assert sorted(scored) == sorted(2 * [f"Q{8 * step + number}" for number in range(8)])


@on_qwen3
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        slow({"scale_rewards": "batch"}, "--scale_rewards batch"),
        slow({"dynamic_sample": True, "loss_type": "dapo"}, "--dynamic_sample"),
        slow({"ranks": 2, "num_generations": 16, "reward_funcs": ["spread", "slowly"]}, "a layout"),
    ],
    ids=["batch scaling", "dynamic", "a group over two ranks"],
)
def test_what_needs_the_whole_batch_overlaps_its_rewards_only_and_says_so(flags, cause, qwen3_server, videos, tmp_path):
    run = Trainer.on(qwen3_server.ready(), tmp_path, videos, **FOUR_PARTS | {"max_steps": 2} | flags).finish()
    run.assert_on_policy([1, 2])
    said = f"Rewards overlap with sampling, but passes wait for the whole rollout, because of {cause}"
    page = text_of(write_report(run.output).path.read_text())
    assert said in run.log and said in page and "Twice the serving GPUs" in page and "Step 2, in" in page


@on_qwen3
@pytest.mark.exhaustive
def test_a_users_batch_reward_gets_its_whole_batch(qwen3_server, videos, tmp_path):
    run = Trainer.on(
        qwen3_server.ready(), tmp_path, videos, **FOUR_PARTS, max_steps=1, reward_funcs=["ranked"]
    ).finish()
    assert "wait for the whole rollout, because of the reward Ranked" in run.log and not run.events("reward_failure")


@on_qwen3
@pytest.mark.exhaustive
def test_a_trainer_that_fails_in_its_first_pass_aborts_the_rest_of_its_rollout(qwen3_server, tmp_path):
    server, plugins = qwen3_server.ready(), [PROBES, PLUGIN, str(Path(PROBES).with_name("endless.py"))]
    rows = questions(tmp_path / "rows.jsonl", "Q0", "Endless 1", "Endless 2", "Endless 3")
    run = Trainer.on(server, tmp_path, rows, **FOUR_PARTS, external_plugins=plugins)
    run.inject("pass-rank-0-step-1", "raise")
    server.inject("every-token", 0.1)
    try:
        assert "injected failure" in run.fail().log
        wait_for(lambda: server.status()["engines"][0]["phase"] == "idle", 10, "the abort")
    finally:
        server.disarm("every-token")


def assert_streams(server):
    """A short call overtakes a long one, whose groups can be aborted singly and together."""
    version, name = server.status()["engines"][0]["weight_version"], f"{server.url}/omni/calls/{time.time_ns()}"

    def start(suffix, texts, tokens):
        rows = [{"messages": media.row(text)["messages"]} for text in texts]
        config, endless = {"max_tokens": tokens, "return_details": True}, list(range(256, 266))
        payload = {"requests": rows, "config": config, "version": version, "suppressed": endless}
        return requests.put(name + suffix, json={"name": "generate", "payload": payload}, timeout=30).json()

    def poll(suffix, after):
        return wait_for(
            lambda: (r := requests.get(name + suffix, params={"after": after}, timeout=9).json())["groups"] and r,
            60,
            "a group",
        )

    def failures(group):
        return {at: own[0]["rollout_infos"].get("omni_failure", {}).get("kind") for at, own in group["outputs"]}

    server.inject("every-token", 0.1)
    try:
        start("long", "AABBCC", 900)
        start("short", "DD", 2)
        assert failures(poll("short", 0)["groups"][0]) == {0: None, 1: None}
        assert len(server.status()["engines"][0]["unfinished"]) == 6
        requests.delete(name + "long", params={"request": 3}, timeout=9).raise_for_status()
        reply = poll("long", 0)
        assert "results" not in reply and list(map(failures, reply["groups"])) == [{2: "aborted", 3: "aborted"}]
        requests.delete(name + "long", timeout=9).raise_for_status()
        wait_for(lambda: server.status()["engines"][0]["phase"] == "idle", 20, "the abort")
        assert [list(failures(group)) for group in poll("long", 1)["groups"]] == [[0, 1], [4, 5]]
    finally:
        server.disarm("every-token")


@on_qwen3
def test_the_server_takes_concurrent_calls_and_aborts_a_group(qwen3_server, videos, tmp_path):
    if not qwen3_server.ready().status()["engines"][0]["weight_version"]:
        Trainer.on(qwen3_server, tmp_path, videos, max_steps=1).finish()
    assert_streams(qwen3_server)


@pytest.mark.exhaustive
def test_so_does_the_asynchronous_engine(miniature, videos, tmp_path):
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, vllm_use_async_engine=True) as server:
        Trainer.on(server, tmp_path, videos, **FOUR_PARTS).finish().assert_on_policy([1, 2, 3])
        assert_streams(server)
