"""With the optimizations on, log-probs and gradients are stock ms-swift's, on the same samples."""

import itertools
from pathlib import Path

import pytest

from tests.support import media
from tests.support.runs import LORA, PLUGIN, PROBES, Trainer, read_lines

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
CASES = ALWAYS | set(itertools.product((QWEN3, QWEN2_5), ("full", "lora"), RANKS)) | {(QWEN2_5, "full-towers", "zero3")}
# In this order, one rank of two never has sound, and its later batches bring no new picture.
ROWS = ["image", "text", "image", "text", "audio under a second", "the same sound again", "one sound in two videos"]
ROWS += ["all three"]


def both_ways(folder, model, family, rows, ranks=1, **flags):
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
    run = Trainer(folder, model, family, rows, ranks=ranks, **recipe | flags | {"learning_rate": 0.0}).finish()
    found = [read_lines(folder / f"differences-{rank}.jsonl")[0] for rank in range(ranks)]
    for differences in found:
        assert differences["logps"] <= 1e-5 and differences["entropies"] <= 1e-5
        assert not {name: error for name, error in differences["gradients"].items() if not error <= 1e-4}
        assert len(differences["lengths"]) > 2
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
    assert ours < 0.75 * stock and 1.3 < run.steps[1]["omni/token_ratio"] <= 1.001 * stock / ours
    assert found["skipped_old_pass"] == [False, True]
    assert any("visual" in name for name in found["gradients"]) == tuner.endswith("towers")


@pytest.mark.exhaustive
def test_without_the_shared_prefix_each_clip_still_runs_once(miniature, videos, tmp_path):
    """Also: a router loss rules the prefix out, and --kl_in_reward reads the old-policy pass."""
    flags = {"router_aux_loss_coef": 0.01, "kl_in_reward": True}
    run, found = both_ways(tmp_path, miniature(QWEN3), QWEN3, videos, **flags)
    assert run.steps[1]["omni/tower_clips"] == 16, "8 pictures and 8 sounds, for 24 samples and 3 passes"
    assert len(set(found["tokens"])) == 1 and found["skipped_old_pass"] == [False, False]
    assert run.log.count("With a router loss, the trainer computes as stock ms-swift does") == 1


@pytest.mark.exhaustive
def test_neftune_keeps_stocks_layout_and_so_the_scale_of_its_noise(miniature, videos, tmp_path):
    family, flags = "qwen2_5_omni", {"num_generations": 4, "max_steps": 1, "neftune_noise_alpha": 5}
    run = Trainer(tmp_path, miniature(family), family, videos, **flags).finish()
    assert "With NEFTune's noise" in run.log and "without the shared prefix" in run.log
    assert run.column("omni/token_ratio") == [1]
