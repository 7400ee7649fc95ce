"""--async_generate samples each rollout during the step before it, corrects the loss for that, and stays checked."""

from pathlib import Path

import pytest

from tests.e2e.test_megatron_faults import DEADLINES, resume_flags
from tests.e2e.test_safe_defaults import asked, questions
from tests.e2e.test_turns import SHORT_TURNS
from tests.support import media
from tests.support.megatron import PP, TP_EP, MegatronTrainer
from tests.support.runs import PLUGIN, PROBES, SCHEDULER, TURNS, Server, Trainer, read_lines, slow, wait_for

on_qwen3 = pytest.mark.xdist_group("qwen3")
QWEN3 = "qwen3_omni_moe"
STALENESS = str(Path(PROBES).with_name("staleness.py"))
ASYNC = {"async_generate": True, "dataset_shuffle": False, "train_dataloader_shuffle": False}
ASYNC |= {"external_plugins": [PROBES, PLUGIN, STALENESS], "log_rollout_offpolicy_metrics": False}
LENGTH = {Trainer: "max_steps", MegatronTrainer: "train_iters"}


def start(kind, server, folder, steps, rows=24, **flags):
    """Each rollout has two rows, in the order Q0, Q1 and so on."""
    folder.mkdir(exist_ok=True)
    dataset = questions(folder / "rows.jsonl", *(f"Q{number}" for number in range(rows)))
    return kind.on(server, folder, dataset, **ASYNC | {LENGTH[kind]: steps} | flags)


def batch(number):
    return [f"Q{row}" for row in (2 * number, 2 * number + 1) for _ in range(2)]


def rollouts(run):
    """The calls of the server, without those for the mismatch check, which have one prompt."""
    return [call for call in read_lines(run.folder / "sampled.jsonl") if len(set(call["prompts"])) > 1]


def assert_checked(run):
    assert max(run.column("omni/logprob_gap")) <= 1e-4 and not run.events("drift")


@on_qwen3
@pytest.mark.parametrize("kind", [Trainer, MegatronTrainer])
def test_rollouts_are_a_step_old_and_corrected_until_a_layer_goes_stale(kind, qwen3_server, tmp_path):
    run = start(kind, qwen3_server.ready(), tmp_path, 12)
    run.pause_after_rollout(1)
    run.pause_after_rollout(4)
    with run.paused():
        wait_for(lambda: len(rollouts(run)) == 2, 60, "the second rollout, while the first is being scored")
    with run.paused():
        run.inject("stale-layer")
    run.fail()

    sampled = rollouts(run)
    assert [(call["version"], call["prompts"]) for call in sampled[:5]] == [(max(n - 1, 0), batch(n)) for n in range(5)]
    assert asked(run, "Q")[:4] == [batch(n) for n in range(4)]
    assert [call["tokens"] for call in run.rewarded()[:4]] == [call["tokens"] for call in sampled[:4]]
    assert run.column("omni/staleness")[:4] == [0, 1, 1, 1]
    weights = read_lines(tmp_path / "weights-0.jsonl")
    off = [max(one["off"] for one in weights if one["step"] == step) for step in (1, 2, 3, 4)]
    assert off[0] < 1e-4 and min(off[1:]) > 1e-3, "only a stale token has an importance weight other than 1"
    assert all(0 < share < 1 for name in ("trainer", "engine") for share in run.column(f"omni/{name}_idle"))

    assert max(run.column("omni/logprob_gap")[:4]) <= 1e-4
    assert "The rollout does not match the policy" in run.log and 4 <= len(run.steps) <= 7
    assert all(event["step"] >= 4 for event in run.events("drift"))


@on_qwen3
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        slow(Trainer, {"ranks": 2, "deepspeed": "zero3", "per_device_train_batch_size": 2, "beta": 0.04}),
        slow(MegatronTrainer, TP_EP | {"beta": 0.04}),
    ],
    ids=["zero3", "TP and EP"],
)
def test_a_dead_engine_and_a_pre_emption_lose_and_repeat_no_row(kind, flags, qwen3_server, tmp_path):
    server = qwen3_server.ready()
    first = start(kind, server, tmp_path / "first", 6, env=DEADLINES, **flags)
    first.pause_after_rollout(1)
    first.inject("reward-rank-1-step-4", "terminate")
    with first.paused():
        wait_for(lambda: len(rollouts(first)) == 2, 60, "the second rollout")
        first.inject("kill-the-next-rollout", server.folder / "faults")
    first.exit_code()
    assert [(event["step"], event["phase"]) for event in first.events("fault")] == [(2, "rollout")]
    assert first.column("omni/staleness") == [0, 1, 0, 1] and first.events("preempted")[0]["step"] == 4

    second = start(kind, server, tmp_path / "second", 6, **flags | resume_flags(first.log)).finish()
    assert asked(first, "Q") + asked(second, "Q") == [batch(n) for n in range(6)]
    assert [call["prompts"] for call in rollouts(second)] == [batch(4), batch(5)], "none is sampled past the end"
    assert max(step["omni/logprob_gap"] for step in first.steps[:3]) <= 1e-4, "SIGTERM may end the last fresh samples"
    assert first.steps[3].get("omni/logprob_gap", 0) <= 1e-4 and not first.events("drift")
    assert_checked(second)


@on_qwen3
@pytest.mark.parametrize(
    ("kind", "flags", "staleness"),
    [
        slow(Trainer, {"rows": 4, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}, [0, 1, 0, 1]),
        slow(Trainer, {"num_iterations": 2, "streaming": True, "tuner_type": "lora"}, [0, 2]),
        slow(Trainer, {"dynamic_sample": True}, [0, 1, 1, 1]),
        slow(MegatronTrainer, PP | {"steps_per_generation": 2, "global_batch_size": 2}, [0, 2]),
    ],
    ids=["epochs", "a stream used twice", "dynamic", "PP, two steps"],
)
def test_no_sample_is_more_than_one_rollout_old(kind, flags, staleness, qwen3_server, tmp_path):
    run = start(kind, qwen3_server.ready(), tmp_path, 4, **flags).finish()
    made = [line for line in run.logged if "omni/staleness" in line]
    assert [line["omni/staleness"] for line in made] == staleness and len(rollouts(run)) == len(staleness)
    assert max(line["omni/logprob_gap"] for line in made) <= 1e-4


@on_qwen3
@pytest.mark.exhaustive
def test_bad_rows_cost_their_groups_and_an_evaluation_is_fresh(qwen3_server, videos, tmp_path):
    good, bad = read_lines(videos), [media.row("<video>?", videos=["gone.mp4"]), media.row("Long " * 500)]
    rows = media.write_rows(tmp_path / "rows.jsonl", [*good[:3], bad[0], good[3], bad[1], *good[4:]])
    flags = ASYNC | {"val_dataset": [questions(tmp_path / "val.jsonl", "V0", "V1", "V2")], "max_steps": 4}
    flags |= {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    run = Trainer.on(qwen3_server.ready(), tmp_path, rows, **flags).finish()
    assert run.column("omni/staleness") == [0, 0.5, 0.5, 1], "a replacement is sampled when it is needed"
    assert len(run.quarantined) == len(run.events("replaced")) == 1
    assert asked(run, "V") == [["V0", "V0", "V1", "V1"], ["V2", "V2"]] * 2
    assert max(line["eval_omni/logprob_gap"] for line in run.logged if "eval_reward" in line) <= 1e-4
    assert_checked(run)


@pytest.mark.exhaustive
def test_a_healthy_run_in_bf16_raises_no_alarm(miniature, videos, tmp_path):
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, torch_dtype="bfloat16") as server:
        flags = ASYNC | {"torch_dtype": "bfloat16", "bf16": True, "max_steps": 40, "max_completion_length": 32}
        run = Trainer.on(server, tmp_path, videos, **flags).finish()
    assert len(run.steps) == 40 and min(run.column("omni/logprob_gap")) > 0 and not run.events("drift")


@pytest.mark.parametrize("scheduler", [slow("listen"), slow("split")])
def test_a_scheduler_on_the_server(scheduler, miniature, two_turns, tmp_path):
    serving = SCHEDULER | {"multi_turn_scheduler": scheduler, "vllm_use_async_engine": True}
    flags = ASYNC | TURNS | SHORT_TURNS | {"vllm_server_pass_dataset": True, "max_steps": 2}
    flags |= {"reward_funcs": ["by_trajectory"]} if scheduler == "split" else {}
    sums = [media.row(f"{n} + 1?", str(n + 1)) for n in range(4)]
    rows = media.write_rows(tmp_path / "rows.jsonl", 2 * (read_lines(two_turns) if scheduler == "listen" else sums))
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, **serving) as server:
        run = Trainer.on(server, tmp_path / "trainer", rows, **flags).finish()
    assert run.column("omni/staleness") == [0, 1]
    if scheduler == "split":
        assert run.column("omni/unchecked_tokens") == [1, 1] and "--async_generate needs fresh samples" in run.log
    else:
        assert_checked(run)
