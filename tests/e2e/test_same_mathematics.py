"""With the optimizations on, log-probs and gradients are stock ms-swift's, on the same samples."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support import media
from tests.support.decoders import build_text, build_vl
from tests.support.qwen3_5 import EXACT, build_qwen3_5
from tests.support.runs import COLOCATE, LARGE, LORA, PLUGIN, PROBES, Trainer, read_lines, slow

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
TOWERS = {"freeze_vit": False, "freeze_aligner": False}
TUNERS = {"full": {}, "lora": LORA, "full-towers": TOWERS, "lora-towers": LORA | TOWERS}
RANKS = {
    "one": {},
    "padding-free": {"env": {"TEST_PADDING_FREE": 1}},
    "ddp": {"ranks": 2},
    "zero2": {"ranks": 2, "deepspeed": "zero2"},
    "zero3": {"ranks": 2, "deepspeed": "zero3"},
}
# `make test` runs these, and `make test-all` the rest too.
ALWAYS = {(QWEN3, "full-towers", "one"), (QWEN2_5, "lora-towers", "padding-free"), (QWEN3, "full", "zero3")}
# Each layout meets both families and both tuners, and each family both tuners.
CASES = ALWAYS | {
    (QWEN2_5, "lora", "one"),
    (QWEN3, "full", "padding-free"),
    (QWEN3, "lora", "ddp"),
    (QWEN2_5, "full", "ddp"),
    (QWEN3, "lora", "zero2"),
    (QWEN2_5, "full", "zero2"),
    (QWEN2_5, "lora", "zero3"),
    (QWEN2_5, "full-towers", "zero3"),
}
# In this order, one rank of two never has sound, and its later batches bring no new picture.
ROWS = ["image", "text", "image", "text", "audio under a second", "the same sound again", "one sound in two videos"]
ROWS += ["all three"]


def both_ways(folder, model, family, rows, ranks=1, min_lengths=3, limits=(1e-5, 1e-5), **flags):
    """Groups of 3 in micro-batches of 8 or 4, so that each holds whole groups and parts of groups."""
    recipe = {
        "external_plugins": [PROBES, PLUGIN, str(Path(PROBES).with_name("twice.py"))],
        "num_generations": 3,
        "per_device_train_batch_size": 8 // ranks,
        "gradient_accumulation_steps": 3,
        "beta": 0.1,
        "temperature": 0.8,
        "log_entropy": True,
        "gradient_checkpointing": True,
        "max_steps": 2,
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
    }
    run = Trainer(folder, model, family, rows, ranks=ranks, **recipe | flags | {"learning_rate": 0.0}).finish(900)
    found = [read_lines(folder / f"differences-{rank}.jsonl")[0] for rank in range(ranks)]
    for differences in found:
        assert differences["logps"] <= limits[0] and differences["entropies"] <= limits[1]
        assert not {name: error for name, error in differences["gradients"].items() if not error <= 1e-4}
        assert len(differences["lengths"]) >= min_lengths
    assert run.column("grad_norm")[0] > 0
    return run, found[0]


@pytest.mark.parametrize(
    ("family", "tuner", "ranks"),
    [pytest.param(*case, marks=() if case in ALWAYS else pytest.mark.exhaustive) for case in sorted(CASES)],
)
def test_log_probs_and_gradients_equal_stock(family, tuner, ranks, miniature, kinds, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds[name] for name in ROWS])
    run, found = both_ways(tmp_path, miniature(family), family, rows, **TUNERS[tuner] | RANKS[ranks])
    stock, ours = found["tokens"]
    ratio = run.steps[1]["omni/token_ratio"]
    assert ours < 0.75 * stock
    # Stock ran padded here, and with padding_free it would have had fewer tokens.
    assert 1 < ratio < stock / ours if ranks == "padding-free" else ratio == pytest.approx(stock / ours, rel=0.001)
    assert found["skipped_old_pass"] == [False, True]
    for tower in ("visual", "audio_tower"):
        assert any(tower in name for name in found["gradients"]) == tuner.endswith("towers")


def singly(ranks):
    """Batch size 1. A rank takes three groups of 4 in a step."""
    return {"num_generations": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 12} | RANKS[ranks]


@pytest.mark.parametrize(
    ("ranks", "reentrant"), [slow("ddp", False), slow("ddp", True), slow("one", False), slow("one", True)]
)
def test_at_batch_size_1_the_prompt_runs_forward_once(ranks, reentrant, miniature, kinds, tmp_path):
    found = [media.row(f"<image>{number}{'x' * 800}?", images=kinds["image"]["images"]) for number in range(2)]
    flags = LORA | singly(ranks) | {"num_generations": 8, "gradient_accumulation_steps": 8}
    flags |= {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}, "ddp_find_unused_parameters": False}
    run, _ = both_ways(tmp_path, miniature(QWEN3), QWEN3, media.write_rows(tmp_path / "a.jsonl", found), **flags)
    assert run.steps[1]["omni/token_ratio"] > 0.9 * 8, "the limit is under the group's size"


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        slow(QWEN3, singly("zero3") | LORA),
        slow(QWEN3, singly("one") | TOWERS),
        slow(QWEN3, singly("ddp") | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 6}),
        slow(QWEN2_5, singly("zero2") | TOWERS),
        slow(QWEN2_5, singly("zero3") | {"gradient_checkpointing": False}),
    ],
    ids=["LoRA, ZeRO-3", "towers", "pairs, DDP", "towers, ZeRO-2", "ZeRO-3 without checkpointing"],
)
def test_a_prompt_is_shared_across_micro_batches(family, flags, miniature, kinds, tmp_path):
    """One row's prompt is too short to share, so the ranks do not keep theirs in the same micro-steps."""
    rows = [kinds["video"], kinds["all three"], kinds["image"], media.row("?"), kinds["audio"], kinds["video"]]
    rows = media.write_rows(tmp_path / "rows.jsonl", rows)
    run, found = both_ways(tmp_path, miniature(family), family, rows, **flags)
    stock, ours = found["tokens"]
    pairs = flags["per_device_train_batch_size"] == 2
    assert ours < 0.7 * stock and run.steps[1]["omni/token_ratio"] > 1.4 + (not pairs) / 2


@pytest.mark.exhaustive
def test_a_group_that_two_optimizer_steps_cut(miniature, videos, tmp_path):
    """A prompt that was kept over an update would give the second step other gradients than stock's layout does."""
    flags = {"num_generations": 8, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    flags |= {"steps_per_generation": 8, "max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "beta": 0.1}
    ours, stock = (
        Trainer(
            tmp_path / str(on), miniature(QWEN3), QWEN3, videos, env={"OMNI_GRPO_SHARED_PREFIX": on}, **flags
        ).finish()
        for on in (True, False)
    )
    lines = [[line for line in run.logged if "grad_norm" in line] for run in (ours, stock)]
    assert [line["grad_norm"] for line in lines[0]] == pytest.approx([line["grad_norm"] for line in lines[1]], rel=1e-4)
    assert lines[0][0]["omni/token_ratio"] > 2 and {line["omni/token_ratio"] for line in lines[1]} == {1}


def smol_lm(folder):
    from huggingface_hub import snapshot_download

    with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", False):
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])


OTHERS = {
    "qwen3": (build_text, {"template": "qwen"}),
    # Its logits pass 32, where fp32's own steps are 4e-6.
    "llama": (smol_lm, {"template": "chatml", "limits": (5e-5, 2e-4)} | LORA),
    "qwen3_vl": (lambda folder: build_vl(folder, "qwen3_vl"), {}),
    "qwen2_5_vl": (lambda folder: build_vl(folder, "qwen2_5_vl"), {"template": "qwen2_5_vl"}),
    "qwen3_5": (lambda folder: build_qwen3_5(folder, **EXACT), {"template": "qwen3_5"}),
}


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen3", "one"),
        pytest.param("llama", "one", marks=[pytest.mark.exhaustive, LARGE]),
        slow("qwen2_5_vl", "one"),
        slow("qwen3_5", "one"),
        *(slow(family, "zero3") for family in ("qwen3", "qwen3_vl", "qwen3_5")),
    ],
)
def test_other_models(family, ranks, kinds, tmp_path):
    build, flags = OTHERS[family]
    rows = [media.row(f"Say a letter. {'Any will do. ' * number}") for number in range(3, 9)]
    if sees := family not in ("qwen3", "llama"):
        rows[:4] = [kinds[name] for name in ("video", "two images", "image", "two videos at two rates")]
    rows = media.write_rows(tmp_path / "rows.jsonl", rows)
    flags = singly(ranks) | flags | {"min_lengths": 1}
    run, found = both_ways(tmp_path, build(tmp_path / "model"), family, rows, **flags)
    stock, ours = found["tokens"]
    assert found["skipped_old_pass"] == [False, True] and bool(run.steps[1].get("omni/tower_clips")) == sees
    assert ours < 0.7 * stock
    if found["logps"] > 1e-5:  # only SmolLM2's limits let it come this far
        pytest.xfail(f"the log-probs differ by {found['logps']:.1e}, and the target is 1e-5")


@pytest.mark.parametrize(
    "flags",
    [
        singly("one"),
        slow(singly("zero3")),
        slow(singly("ddp") | {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}),
    ],
    ids=["singly", "ZeRO-3", "beside other groups, DDP"],
)
def test_zero_variance_groups_need_no_pass(flags, miniature, kinds, tmp_path):
    hard = [kinds[name] | {"messages": media.row(f"<{name}>Hard?")["messages"]} for name in ("video", "audio")]
    rows = [kinds["image"], hard[0], kinds["video"], kinds["audio"], kinds["text"], hard[1]]
    flags = flags | {"beta": 0.0, "reward_funcs": ["often_tied"], "log_entropy": False, "loss_type": "dapo"}
    flags |= {"log_rollout_offpolicy_metrics": False}
    run, _ = both_ways(tmp_path, miniature(QWEN3), QWEN3, media.write_rows(tmp_path / "rows.jsonl", rows), **flags)
    assert run.steps[1]["omni/tied_completions"] == 8 and run.steps[1]["omni/tower_clips"] == 2


@pytest.mark.exhaustive
def test_with_no_variance_the_optimizer_still_steps_and_the_mismatch_check_is_fed(miniature, videos, tmp_path):
    flags = COLOCATE | {"reward_funcs": ["often_tied"], "log_rollout_offpolicy_metrics": False, "top_k": 3}
    run = Trainer(tmp_path, miniature(QWEN3), QWEN3, videos, weight_decay=10.0, save_strategy="steps", **flags).finish()
    assert run.column("omni/tied_completions") == [3] * 3 and run.column("grad_norm") == [0] * 3
    assert max(run.column("omni/logprob_gap")) <= 1e-5
    before, after = (load_file(f / "model.safetensors") for f in (miniature(QWEN3), run.output / "checkpoint-3"))
    name = "thinker.model.layers.0.self_attn.q_proj.weight"
    torch.testing.assert_close(after[name], before[name] * (1 - 5e-4 * 10) ** 3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3", "qwen2_5_vl", "qwen3_vl"])
def test_other_models_stay_on_policy_with_vllm(family, kinds, tmp_path):
    build, flags = OTHERS[family]
    seen = [row for name, row in media.seen_kinds(kinds, tmp_path).items() if name not in ("text", "frames")]
    rows = [media.row("Say a letter. " * 4)] * 9 if family == "qwen3" else seen
    rows = media.write_rows(tmp_path / "rows.jsonl", rows)
    flags = (
        COLOCATE | flags | {"num_generations": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 12}
    )
    run = Trainer(tmp_path, build(tmp_path / "model"), family, rows, **flags).finish()
    run.assert_on_policy([1, 2, 3])
    assert min(run.column("omni/token_ratio")) > 1.5
    # An earlier test may have decoded these files.
    assert family == "qwen3" or sum(run.column("omni/decodes") + run.column("omni/cache_hits")) > 0


@pytest.mark.exhaustive
def test_several_turns_share_their_first_prompt(miniature, videos, tmp_path):
    flags = singly("one") | COLOCATE | {"multi_turn_scheduler": "again", "max_turns": 2, "loss_scale": "default"}
    run, found = both_ways(tmp_path, miniature(QWEN3), QWEN3, videos, **flags)
    assert found["tokens"][1] < 0.8 * found["tokens"][0] and len(run.rewarded()[0]["tokens"][0]) == 2


@pytest.mark.exhaustive
def test_without_the_shared_prefix_each_clip_still_runs_once(miniature, videos, tmp_path):
    """Also: a router loss rules the prefix out, and --kl_in_reward reads the old-policy pass."""
    flags = {"router_aux_loss_coef": 0.01, "kl_in_reward": True}
    run, found = both_ways(tmp_path, miniature(QWEN3), QWEN3, videos, **flags)
    assert run.steps[1]["omni/tower_clips"] == 16, "8 pictures and 8 sounds, for 24 samples and 3 passes"
    assert len(set(found["tokens"])) == 1 and found["skipped_old_pass"] == [False, False]
    assert run.log.count("on   tower reuse\n  off  shared prefix, because of a router loss") == 1


@pytest.mark.exhaustive
def test_neftune_keeps_stocks_layout_and_so_the_scale_of_its_noise(miniature, videos, tmp_path):
    family, flags = "qwen2_5_omni", {"num_generations": 4, "max_steps": 1, "neftune_noise_alpha": 5}
    run = Trainer(tmp_path, miniature(family), family, videos, **flags).finish()
    assert "off  shared prefix, because of NEFTune's noise" in run.log
    assert run.column("omni/token_ratio") == [1]
