"""bf16 and experts: routing replay, and the alarm that calibrates itself."""

import json
import shutil
from statistics import fmean

import pytest
from safetensors.torch import load_file, save_file

from tests.support import media
from tests.support.models import build_test_miniature
from tests.support.runs import COLOCATE, FAULTY, LORA, SCHEDULER, SECOND_RUNNER, Server, Trainer

QWEN3 = "qwen3_omni_moe"
BF16 = COLOCATE | FAULTY | {"torch_dtype": "bfloat16", "num_generations": 4, "max_completion_length": 12}
REPLAY = {"OMNI_GRPO_ROUTING_REPLAY": True} | SECOND_RUNNER  # vLLM 0.32 reports its experts from no other
REPORTS = {"vllm_engine_kwargs": COLOCATE["vllm_engine_kwargs"] | {"enable_return_routed_experts": True}}


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    shape = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
    return build_test_miniature(QWEN3, tmp_path_factory.mktemp("experts"), text_config=shape)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    videos = [media.clip(folder / f"{seed}.mp4", 2, seed=seed) for seed in range(8)]
    return media.write_rows(folder / "rows.jsonl", [media.row("<video>Which?", videos=[video]) for video in videos])


@pytest.mark.exhaustive
def test_200_healthy_steps_raise_no_alarm(miniature, clips, tmp_path):
    """At this rate the policy is thrown about, and its noise with it."""
    flags = BF16 | {"max_steps": 200, "per_device_train_batch_size": 8, "env": {"USE_AUDIO_IN_VIDEO": "false"}}
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, clips, **flags).finish()
    gaps = run.column("omni/logprob_gap")
    assert len(gaps) == 200 and not run.events("drift")
    assert max(gaps) > 4 * fmean(gaps[:3]) and max(run.column("omni/drift_limit")[1:]) < 0.1


@pytest.mark.exhaustive
def test_small_faults_are_caught_within_three_rollouts(many_experts, clips, tmp_path):
    plan = {"positions": [[6, 8]], "rate": [[13, 14]], "stale": [[18, 30]]}
    flags = BF16 | {"max_steps": 30, "per_device_train_batch_size": 32, "learning_rate": 1e-4}
    env = {"TEST_SMALL_FAULTS": json.dumps(plan), "OMNI_GRPO_WEIGHT_RECEIPTS": False}  # which would name the layer
    run = Trainer(tmp_path, many_experts, QWEN3, clips, env=env, **flags).fail()
    print(*zip(run.step_numbers, run.column("omni/logprob_gap"), run.column("omni/drift_limit"), strict=True), sep="\n")
    alarms, faulty = {event["step"] + 1 for event in run.events("drift")}, set()
    for fault, ((first, last),) in plan.items():
        assert alarms & {first, first + 1, first + 2}, fault
        faulty |= set(range(first, last + 1))
    assert alarms <= faulty and max(run.column("omni/logprob_gap")) < 0.1
    assert "ParityError: The rollout does not match" in run.log and "this run's own noise" in run.log
    sent = run.column("omni/sync_bytes")
    assert sent[14] == sent[0] > sent[13], "an alarm is answered with a full sync"


@pytest.mark.exhaustive
def test_with_replay_routing_differs_on_no_token(many_experts, clips, tmp_path):
    """The experts weigh as much as in a trained model, where a flipped one shows."""
    model = shutil.copytree(many_experts, tmp_path / "model")
    weights = {
        n: w * (8 if ".experts." in n and "down_proj" in n else 1)
        for n, w in load_file(model / "model.safetensors").items()
    }
    save_file(weights, model / "model.safetensors", metadata={"format": "pt"})
    flags = BF16 | {
        "max_steps": 12,
        "per_device_train_batch_size": 32,
        "learning_rate": 1e-4,
        "gradient_checkpointing": True,
    }
    flags |= {"save_strategy": "steps", "save_steps": 12}
    plain = Trainer(tmp_path / "plain", model, QWEN3, clips, env=SECOND_RUNNER, **flags | REPORTS).finish()
    replayed = Trainer(tmp_path / "replayed", model, QWEN3, clips, env=REPLAY, **flags).finish()
    for run in (plain, replayed):
        print(
            fmean(run.column("omni/logprob_gap")),
            max(run.column("omni/logprob_gap_max")),
            fmean(run.column("omni/routing_differs")),
        )
    assert min(plain.column("omni/routing_differs")) > 0 and min(replayed.column("omni/routing_replayed")) > 0
    assert replayed.column("omni/routing_differs") == [0] * 12 and min(replayed.column("omni/token_ratio")) > 2
    assert fmean(replayed.column("omni/logprob_gap")) < fmean(plain.column("omni/logprob_gap"))
    trained = load_file(replayed.output / "checkpoint-12" / "model.safetensors")
    assert all(
        not trained[name].equal(weights[name].bfloat16()) for name in weights if name.endswith("mlp.gate.weight")
    )


@pytest.mark.parametrize("layout", ["singly", pytest.param("padded, on a server", marks=pytest.mark.exhaustive)])
def test_replay_follows_every_turn(layout, many_experts, two_turns, tmp_path):
    """In fp32 both sides choose alike, so an expert that is replayed at another token's place would show."""
    flags = SCHEDULER | LORA | {"beta": 0.01, "gradient_checkpointing": True, "log_rollout_offpolicy_metrics": False}
    if layout == "singly":
        flags |= COLOCATE | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "num_generations": 4}
        run = Trainer(tmp_path, many_experts, QWEN3, two_turns, env=REPLAY, **flags).finish()
    else:
        with Server(tmp_path / "server", many_experts, QWEN3, env=REPLAY) as server:
            run = Trainer.on(
                server, tmp_path, two_turns, env=REPLAY | {"OMNI_GRPO_SHARED_PREFIX": False}, **flags
            ).finish()
    assert max(run.column("omni/logprob_gap")) < 1e-5 and max(run.column("grad_norm")) > 0
    assert run.column("omni/routing_differs") == [0] * 3 and max(run.column("omni/routing_replayed")) < 0.01


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_replay_needs_a_server_that_reports_its_experts(qwen3_server, videos, tmp_path):
    assert "but vLLM reports no experts" in Trainer.on(qwen3_server, tmp_path, videos, env=REPLAY).fail().log


@pytest.mark.exhaustive
def test_a_young_update_survives_the_merge_where_vllm_takes_no_adapter(miniature, videos, tmp_path):
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, videos, **BF16 | LORA | {"learning_rate": 1e-5, "max_steps": 4})
    assert abs(run.finish().steps[-1]["omni/lora_rounded_away"]) < 0.25 and not run.events("drift")


@pytest.mark.exhaustive
def test_perturbed_passes_and_replay_under_zero3_with_one_row_at_a_time(many_experts, clips, tmp_path):
    flags = BF16 | LORA | {"ranks": 2, "deepspeed": "zero3", "bf16": True, "gradient_checkpointing": True, "beta": 0.01}
    flags |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "max_steps": 5}
    run = Trainer(
        tmp_path, many_experts, QWEN3, clips, env=REPLAY | {"TEST_SMALL_FAULTS": '{"bf16": []}'}, **flags
    ).finish()
    assert not run.events("drift") and max(run.column("omni/drift_limit")[1:]) < 0.1
    assert run.column("omni/routing_differs") == [0] * 5 and max(run.column("omni/routing_replayed")) < 0.3
