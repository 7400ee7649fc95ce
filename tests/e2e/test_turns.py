"""Every turn of a rollout is checked, whichever side has the scheduler."""

import pytest

from tests.support import media
from tests.support.qwen3_5 import build_qwen3_5
from tests.support.runs import COLOCATE, SCHEDULER, TURNS, Server, Trainer

QWEN3 = "qwen3_omni_moe"
SHORT_TURNS = {"max_completion_length": 3, "per_device_train_batch_size": 8, "log_rollout_offpolicy_metrics": False}


def check(run, scheduler, tmp_path):
    """Three healthy steps. Then the trainer is told of another second sound: one as long, and a longer one."""
    run.pause_after_rollout(3)
    with run.paused():
        scheduler.inject("other-second-sound", media.wave(tmp_path / "other.wav", 1.2, seed=40))
        run.pause_after_rollout(4)
    run.reach(3)
    with run.paused():
        scheduler.inject("other-second-sound", media.wave(tmp_path / "longer.wav", 2.5, seed=40))
    run.fail()
    healthy = run.steps[:3]
    assert len(run.steps) == 4 and max(step["omni/logprob_gap"] for step in healthy) <= 1e-5
    assert run.column("num_turns") == [2] * 4 and run.column("omni/unchecked_turns") == [0] * 4
    firsts = [tokens[0] for rollout in run.rewarded() for tokens in rollout["tokens"]]
    assert {turn[-1] == 258 for turn in firsts} == {True, False}, "some first turns end, and some are cut"
    assert all(0 < step["omni/unchecked_tokens"] < 0.5 for step in healthy), "the markers after a cut turn"
    (said,) = [event for event in run.events("warning") if event["kind"] == "unchecked"]
    assert "the end marker that ms-swift adds to a cut turn" in said["message"]
    (drift,) = run.events("drift")
    assert drift["step"] == 3 and drift["row"].startswith("turn 2 of the row")
    assert "ParityError: vLLM and the trainer have different tokens for turn 2 of the row" in run.log


FLAGS = SHORT_TURNS | {"max_steps": 5, "env": {"OMNI_GRPO_DRIFT_LIMIT": 1e-5, "OMNI_GRPO_DRIFT_PATIENCE": 0}}


def test_colocate(miniature, two_turns, tmp_path):
    with Trainer(tmp_path, miniature(QWEN3), QWEN3, two_turns, **COLOCATE | SCHEDULER | FLAGS) as run:
        check(run, run, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_a_server_with_the_scheduler_on_the_trainer(qwen3_server, two_turns, tmp_path):
    with Trainer.on(qwen3_server, tmp_path, two_turns, **SCHEDULER | FLAGS) as run:
        check(run, run, tmp_path)


@pytest.mark.exhaustive
def test_a_server_with_the_scheduler(miniature, two_turns, tmp_path):
    flags = TURNS | FLAGS | {"vllm_server_pass_dataset": True, "repetition_penalty": 1.2}
    with (
        Server(tmp_path / "server", miniature(QWEN3), QWEN3, **SCHEDULER, vllm_use_async_engine=True) as server,
        Trainer.on(server, tmp_path / "trainer", two_turns, **flags) as run,
    ):
        check(run, server, tmp_path)


@pytest.fixture
def sums(tmp_path):
    return media.write_rows(tmp_path / "sums.jsonl", [media.row(f"{n} + 1?", str(n + 1)) for n in range(4)])


def assert_on_policy(run, limit=1e-5):
    assert max(run.finish().column("num_turns")) > 1 and max(run.column("omni/logprob_gap")) <= limit


@pytest.mark.exhaustive
def test_ms_swifts_scheduler_that_goes_on_within_an_answer(miniature, sums, tmp_path):
    flags = {"multi_turn_scheduler": "math_tip_trick", "max_turns": 2, "max_completion_length": 20}
    assert_on_policy(run := Trainer(tmp_path, miniature(QWEN3), QWEN3, sums, **COLOCATE | flags))
    dropped = [sum(tokens[0][0] == 258 for tokens in rollout["tokens"]) for rollout in run.rewarded()]
    assert run.column("omni/unchecked_turns") == dropped and any(dropped), "it drops an empty first answer"
    assert "the scheduler has dropped or rewritten that answer" in run.log


@pytest.mark.exhaustive
@pytest.mark.parametrize("thinking", [False, True])
def test_a_template_that_writes_think_tags_of_its_own(thinking, sums, tmp_path):
    flags = COLOCATE | SCHEDULER | SHORT_TURNS | {"torch_dtype": "bfloat16", "vllm_enable_prefix_caching": False}
    flags |= {"template": "qwen3_5"}
    run = Trainer(tmp_path, build_qwen3_5(tmp_path / "model"), "qwen3_5", sums, enable_thinking=thinking, **flags)
    assert_on_policy(run, 0.05)
    assert run.column("omni/unchecked_turns") == [0] * 3


def assert_unchecked(run, cause):
    assert run.finish().column("omni/unchecked_tokens") == [1] * 3
    assert sum(cause in event["message"] for event in run.events("warning")) == 1


@pytest.mark.exhaustive
def test_a_grammar_turns_the_mismatch_check_off_aloud(miniature, sums, tmp_path):
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, sums, structured_outputs_regex="[A-D]+", **COLOCATE)
    assert_unchecked(run, "cannot reproduce vLLM's log-probs with --structured_outputs_regex")


@pytest.mark.exhaustive
def test_top_k_goes_unchecked_aloud_where_a_scheduler_splits_a_trajectory(miniature, sums, tmp_path):
    splits = SCHEDULER | {"multi_turn_scheduler": "split", "vllm_use_async_engine": True}
    flags = TURNS | SHORT_TURNS | {"top_k": 3, "vllm_server_pass_dataset": True, "reward_funcs": ["by_trajectory"]}
    with Server(tmp_path / "server", miniature(QWEN3), QWEN3, **splits) as server:
        run = Trainer.on(server, tmp_path / "trainer", sums, **flags)
        assert_unchecked(run, "a scheduler that splits a trajectory")
