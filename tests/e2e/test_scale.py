"""Several ranks, several workers, several servers."""

import pytest

from tests.support import media
from tests.support.runs import LARGE, LORA, PROCESSES_AS_ON_A_GPU, Server, Trainer


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
def test_zero3_lora_with_one_group_spread_over_two_ranks(qwen3_server, videos, tmp_path):
    """The shape of ms-swift #6882."""
    flags = LORA | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "num_generations": 4}
    flags |= {"beta": 0.001, "deepspeed": "zero3", "gradient_checkpointing": True, "move_model_batches": 2}
    Trainer.on(qwen3_server, tmp_path, videos, ranks=2, **flags).finish().assert_on_policy([1, 2, 3])


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen2_5")
@pytest.mark.parametrize("stage", ["zero2", "zero3"])
def test_ranks_that_hold_different_modalities(qwen2_5_server, stage, kinds, tmp_path):
    rows = [kinds[name] for name in ("audio", "text", "image", "video", "text", "audio")]
    flags = {"per_device_train_batch_size": 2, "dataset_shuffle": False, "train_dataloader_shuffle": False}
    flags |= {"deepspeed": stage, "freeze_vit": False}
    dataset = media.write_rows(tmp_path / "rows.jsonl", rows)
    run = Trainer.on(qwen2_5_server, tmp_path, dataset, ranks=2, **flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert [run.rewarded(rank)[0]["prompts"][0][0] for rank in (0, 1)] == ["<audio>Which?", "Which letter?"]


@pytest.mark.xdist_group("qwen2_5")
def test_a_frozen_rank_ends_all_ranks_and_is_named(qwen2_5_server, kinds, tmp_path):
    """Also: --truncation_strategy delete replaces whole groups."""
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["text"], kinds["video"], media.row("Long " * 100)])
    flags = {"per_device_train_batch_size": 3, "truncation_strategy": "delete", "max_length": 400}
    run = Trainer.on(qwen2_5_server, tmp_path, rows, ranks=2, env={"OMNI_GRPO_WATCHDOG_TIMEOUT": 15}, **flags)
    run.inject("reward-rank-1-step-3", "freeze")
    run.fail().assert_on_policy([1, 2])
    assert "Rank 1, in phase reward of step 3, has stopped answering" in run.log
    (stall,) = run.events("stall")
    report = run.output / "omni_grpo" / stall["stacks"]
    assert "_compute_rewards_per_func" in (report / "rank-0.txt").read_text()
    assert "llm_worker" in (report / "server-0.txt").read_text()
    prompts = [prompt[0] for rank in (0, 1) for prompt in run.rewarded(rank)[0]["prompts"]]
    assert prompts[::2] == prompts[1::2] and not any(prompt.startswith("Long") for prompt in prompts)


@pytest.mark.exhaustive
@LARGE
def test_two_servers_one_tensor_parallel_and_one_asynchronous(miniature, kinds, tmp_path):
    family = "qwen3_omni_moe"
    model = miniature(family)
    rows = media.write_rows(tmp_path / "rows.jsonl", [*list(kinds.values())[1:], media.row("Long " * 500)])
    with (
        Server(tmp_path / "tp", model, family, env=PROCESSES_AS_ON_A_GPU, vllm_tensor_parallel_size=2) as sharded,
        Server(tmp_path / "async", model, family, env=PROCESSES_AS_ON_A_GPU, vllm_use_async_engine=True) as plain,
    ):
        flags = {
            "vllm_server_host": ["127.0.0.1"] * 2,
            "vllm_server_port": [sharded.port, plain.port],
            "vllm_server_group_port": [sharded.sync_port, plain.sync_port],
            "vllm_server_timeout": 500,
            "per_device_train_batch_size": 32,
            "max_steps": 9,
        }
        run = Trainer.on(sharded, tmp_path, rows, **flags)
        run.pause_after_rollout(3)
        with run.paused():
            assert sharded.status()["workers"] == 2
            sharded.inject("load-rank-1", "raise")
        run.fail().assert_on_policy([1, 2, 3])
    assert "worker 1: vLLM's weight load raised" in run.log and "injected failure" in run.log
    assert [event["kind"] for event in run.events("replaced")] == ["overlong"]
