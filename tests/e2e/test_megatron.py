"""Real `megatron rlhf` with real vLLM: the rollout is the policy, and the mathematics is stock's."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from swift_omni_grpo.tools.demo import recipes
from swift_omni_grpo.tools.demo.miniature import build_miniature
from swift_omni_grpo.tools.demo.task import write_split
from swift_omni_grpo.tools.report import incidents
from swift_omni_grpo.tools.report.stored_run import load
from swift_omni_grpo.utils.ports import free_port
from swift_omni_grpo.utils.recipe import as_flags
from tests.support import media
from tests.support.megatron import LORA, OVERLAPPED, PP, RECOMPUTE, RECORDER, REPORTED, TP_EP, MegatronTrainer
from tests.support.runs import COLOCATE, LARGE, PLUGIN, PROBES, ROOT, Server, child_environment, slow

FAMILY = "qwen3_omni_moe"
IN_ORDER = {"dataset_shuffle": False}
OMNI_GRPO = [sys.executable, "-m", "swift_omni_grpo"]


def assert_exact(run, steps=3):
    assert run.step_numbers == list(range(1, steps + 1))
    assert max(run.column("omni/logprob_gap")) <= 1e-5, run.column("omni/logprob_gap")
    assert max(run.column("grad_norm")) > 0
    run.assert_gradients()


@pytest.fixture(scope="module")
def sounds_and_videos(kinds, tmp_path_factory):
    """A step takes two rows: two sounds; two videos with sound; a picture and plain text."""
    names = ("audio", "audio at 44.1 kHz", "video", "video at an odd rate", "image", "text")
    return media.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", [kinds[name] for name in names])


@pytest.mark.parametrize(
    "layout",
    [TP_EP | RECOMPUTE | {"vllm_tensor_parallel_size": 2}, slow(PP)],
    ids=["TP 2 and EP 2", "PP 2"],
)
def test_the_reported_set_up(layout, miniature, sounds_and_videos, tmp_path, monkeypatch):
    flags = REPORTED | IN_ORDER | layout | {"num_generations": 4, "global_batch_size": 8}
    monkeypatch.setenv("OMNI_GRPO_CACHE_DIR", str(tmp_path / "cache"))
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, sounds_and_videos, **flags).finish()
    assert_exact(run)
    assert run.steps[-1]["kl"] > 0 and run.steps[-1]["load_balancing_loss"] > 0
    assert "on   tower reuse\n  on   shared prefix" in run.log

    # Counted at the towers themselves, over the reference, old-policy and training passes.
    passes = [run.recorded(step)["clips"] for step in (1, 2, 3)]
    assert passes == [{"vision": 0, "audio": 2}, {"vision": 2, "audio": 2}, {"vision": 1, "audio": 0}]
    assert run.column("omni/tower_clips") == [2, 4, 1]
    assert sum(run.column("omni/decodes")) == 5
    first, *later = run.column("omni/sync_bytes")
    assert max(later) < first / 2  # without the frozen towers

    stored = load(run.output)
    assert incidents.status(stored).title == "Finished" and len(stored.series("omni/seconds/rollout")) == 3
    assert [len(group["completions"]) for group in stored.samples] == [4, 4, 4]
    assert (run.output / "checkpoint-3" / "omni_grpo_media.json").is_file()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "family, flags",
    [
        (FAMILY, {"micro_batch_size": 2, "top_k": 3, "repetition_penalty": 1.1, "log_completions": True}),
        (FAMILY, TP_EP | {"top_p": 0.9, "micro_batch_size": 2, "padding_free": False}),
        (FAMILY, LORA | {"micro_batch_size": 2, "padding_free": False}),
        (FAMILY, LORA | TP_EP | {"target_modules": ["all-linear", "all-router"]}),
        (FAMILY, LORA | PP | {"freeze_vit": False}),
        (FAMILY, PP | {"freeze_vit": False, "freeze_aligner": False}),
        (FAMILY, {"ranks": 2, "expert_model_parallel_size": 2} | OVERLAPPED),
        ("qwen2_5_omni", {"ranks": 2, "tensor_model_parallel_size": 2}),
        ("qwen2_5_omni", LORA | {"vllm_enable_lora": True}),
    ],
    ids=[
        "packed, with cuts", "TP, padded, with cuts", "LoRA, padded", "LoRA, TP and EP", "LoRA on towers, PP",
        "trained towers, PP", "DP and EP, overlapped", "Qwen2.5, TP", "Qwen2.5, adapter",
    ],
)  # fmt: skip
def test_every_kind_of_row_is_on_policy(family, flags, miniature, all_kinds, tmp_path):
    flags = COLOCATE | {"global_batch_size": 16, "beta": 0.03} | flags
    assert_exact(MegatronTrainer(tmp_path, miniature(family), family, all_kinds, **flags).finish())


@pytest.mark.exhaustive
@pytest.mark.xdist_group("qwen3")
@pytest.mark.parametrize("flags", [TP_EP, PP | LORA], ids=["TP and EP", "LoRA, PP"])
def test_a_server_gets_the_shards(flags, qwen3_server, sounds_and_videos, tmp_path):
    assert_exact(MegatronTrainer.on(qwen3_server.ready(), tmp_path, sounds_and_videos, **flags).finish())


@pytest.mark.exhaustive
def test_a_server_gets_an_adapter_alone(miniature, videos, tmp_path):
    family = "qwen2_5_omni"
    with Server(tmp_path / "server", miniature(family), family, vllm_enable_lora=True) as server:
        run = MegatronTrainer.on(server, tmp_path, videos, **LORA | PP).finish()
    assert_exact(run)
    first, *later = run.column("omni/sync_bytes")
    assert max(later) < first / 20


@pytest.mark.parametrize("layout", [slow({}), slow(TP_EP), slow(PP)], ids=["one rank", "TP 2 and EP 2", "PP 2"])
def test_gradients_equal_stocks(layout, miniature, kinds, tmp_path):
    """On rows where stock is right: text, and sound at 16 kHz."""
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["audio"], kinds["text"]] * 2)
    flags = REPORTED | IN_ORDER | layout | {"num_generations": 4, "global_batch_size": 8, "train_iters": 2}
    flags |= {"clip_grad": 0}
    without = {"external_plugins": [PROBES, RECORDER], "env": {"TEST_STOCK": 1}}
    ours = MegatronTrainer(tmp_path / "ours", miniature(FAMILY), FAMILY, rows, **flags).finish()
    stock = MegatronTrainer(tmp_path / "stock", miniature(FAMILY), FAMILY, rows, **flags | without).finish()
    assert "omni/logprob_gap" not in stock.steps[0] and stock.recorded(1)["clips"]["vision"] > 0
    for rank in range(ours.ranks):
        assert ours.rewarded(rank) == stock.rewarded(rank)
        for step in (1, 2):
            mine, theirs = (run.recorded(step, rank)["gradients"] for run in (ours, stock))
            errors = {name: (mine[name] - theirs[name]).norm() / theirs[name].norm().clamp(1e-9) for name in theirs}
            print(f"rank {rank}, step {step}: {max(errors.values()):.1e}")
            assert mine.keys() == theirs.keys() and max(errors.values()) <= 1e-4, errors


@pytest.mark.exhaustive
def test_placeholders_are_suppressed_over_a_split_vocabulary(miniature, sounds_and_videos, tmp_path):
    model = miniature(FAMILY, favoured=(*"AB", "<|audio_pad|>", "<|vision_start|>", "<|im_end|>"))
    assert_exact(MegatronTrainer(tmp_path, model, FAMILY, sounds_and_videos, **COLOCATE | TP_EP).finish())


@pytest.mark.exhaustive
def test_in_bf16_neither_a_sync_nor_a_save_alters_loras_base(miniature, videos, tmp_path):
    flags = COLOCATE | LORA | {"torch_dtype": "bfloat16", "bf16": True, "save_steps": 2}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, **flags).finish()
    assert max(run.column("omni/logprob_gap")) < 0.05
    run.assert_gradients()
    for step in (1, 2, 3):
        changed = run.recorded(step)["changed"]
        assert changed and all(".lora_" in name for name in changed)
    name = "thinker.model.layers.1.self_attn.o_proj.weight"
    base, merged = (
        load_file(f / "model.safetensors")[name] for f in (miniature(FAMILY), run.output / "checkpoint-3-merged")
    )
    adapter = load_file(run.output / "checkpoint-3" / "adapter_model.safetensors")
    a, b = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{part}.weight"].float() for part in "AB")
    torch.testing.assert_close(merged.float(), base + 4 * b @ a, atol=2e-3, rtol=1e-2)
    assert (merged.float() - base).abs().max() > 1e-2


@pytest.mark.exhaustive
@LARGE
def test_groups_stay_whole_where_the_stages_of_two_pipelines_alternate(miniature, videos, tmp_path):
    flags = COLOCATE | PP | {"ranks": 4, "num_generations": 4, "global_batch_size": 8, "train_iters": 2}
    flags |= {"vllm_gpu_memory_utilization": 0.08}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, **flags).finish()
    assert_exact(run, steps=2)
    prompts = [str(prompt) for rank in range(4) for prompt in run.rewarded(rank)[0]["prompts"]]
    assert len(set(prompts[:4])) == len(set(prompts[4:])) == 1 and prompts[0] != prompts[4]


@pytest.mark.exhaustive
def test_evaluation_dynamic_sampling_and_a_rollout_for_two_steps(miniature, videos, tmp_path):
    flags = COLOCATE | PP | {"val_dataset": [f"{videos}#2"], "eval_steps": 2, "train_iters": 4}
    flags |= {"steps_per_generation": 2, "dynamic_sample": True, "truncation_strategy": "delete"}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, videos, **flags).finish()
    stored = load(run.output)
    assert [step for step, _ in stored.series("omni/logprob_gap")] == [1, 3]
    assert [step for step, _ in stored.series("eval_reward")] == [2, 4]
    assert max(gap for name in ("omni/logprob_gap", "eval_omni/logprob_gap") for _, gap in stored.series(name)) <= 1e-5


@pytest.mark.exhaustive
def test_replicas_whose_turns_end_apart(miniature, kinds, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["audio"], kinds["text"]])
    flags = COLOCATE | {"multi_turn_scheduler": "again"}
    run = MegatronTrainer(tmp_path, miniature(FAMILY), FAMILY, rows, ranks=2, max_turns=3, **flags).finish()
    assert run.step_numbers == [1, 2, 3]
    assert sorted(len(run.rewarded(rank)[0]["tokens"][0]) for rank in (0, 1)) == [1, 2]


@pytest.mark.exhaustive
def test_the_example_runs_with_only_sizes_and_devices_overridden(miniature, kinds, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["audio"]] * 4)
    path = ROOT / "examples" / "qwen3_omni_audio_megatron.yaml"
    sizes = {
        "model": miniature(FAMILY),
        "dataset": rows,
        "output_dir": tmp_path / "run",
        "tensor_model_parallel_size": 2,
        "expert_model_parallel_size": 2,
        "vllm_tensor_parallel_size": 2,
        "global_batch_size": 16,
        "micro_batch_size": 2,
        "max_completion_length": 6,
    }
    flags = as_flags(sizes | recipes.VLLM)
    devices = recipes.LOCAL | {"NPROC_PER_NODE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env = child_environment() | {name: str(value) for name, value in devices.items()}
    done = subprocess.run([*OMNI_GRPO, "train", path, *flags], env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "step 2/2" in done.stdout, done.stdout + done.stderr
    stored = load(tmp_path / "run")
    assert incidents.status(stored).title == "Finished"
    assert max(gap for _, gap in stored.series("omni/logprob_gap")) < 0.05  # in bf16
    assert subprocess.run([*OMNI_GRPO, "report", tmp_path / "run"], env=env).returncode == 0
    assert "omni_choice" in next((tmp_path / "run").rglob("report.html")).read_text()


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_miniature_learns_the_demos_task(tmp_path):
    build_miniature(FAMILY, model := tmp_path / "model")
    rows, held_out = write_split(tmp_path, "train", 64, seed=1, lacking=4), write_split(tmp_path, "test", 64, seed=2)
    flags = COLOCATE | {"num_generations": 8, "global_batch_size": 128, "micro_batch_size": 16}
    flags |= {"reward_funcs": ["omni_choice"], "max_completion_length": 1, "train_iters": recipes.STEPS}
    run = MegatronTrainer(tmp_path, model, FAMILY, rows, external_plugins=[PLUGIN], **flags)
    assert run.exit_code(900) == 0, run.log[-4000:]
    values = {"dataset": held_out, "output": tmp_path / "result.json", "reward_funcs": "omni_choice", "system": ""}
    values |= {"device_map": "cpu", "max_batch_size": 64, "max_new_tokens": 1}
    # No media setting is given: the checkpoint remembers them.
    env = child_environment() | {name: str(value) for name, value in recipes.LOCAL.items()}
    checkpoint = run.output / f"checkpoint-{recipes.STEPS}"
    subprocess.run([*OMNI_GRPO, "eval", checkpoint, *as_flags(values)], env=env, check=True)
    scores = json.loads((tmp_path / "result.json").read_text())["scores"]["omni_choice"]
    print({condition: score["mean"] for condition, score in scores.items()})
    assert scores["whole"]["mean"] >= 0.95 and max(scores["muted"]["mean"], scores["blanked"]["mean"]) <= 0.65
