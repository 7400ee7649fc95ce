"""Under Megatron, the optimizations leave every gradient as it is without them, on the same samples."""

import pytest

from tests.support import media
from tests.support.decoders import build_text, build_vl
from tests.support.megatron import LORA, OVERLAPPED, PP, RECOMPUTE, REPORTED, TP_EP, MegatronTrainer
from tests.support.runs import COLOCATE, slow

QWEN3 = "qwen3_omni_moe"
GROUPS = {"num_generations": 4, "global_batch_size": 16, "temperature": 0.8, "dataset_shuffle": False}
WHOLE_GROUPS = {"micro_batch_size": 4}
NOTHING_RECOMPUTED = {"recompute_granularity": "none"}


@pytest.fixture(scope="module")
def rows(kinds, tmp_path_factory):
    """One prompt is too short to share, so replicas do not share theirs in the same micro-batches."""
    found = [kinds["all three"], kinds["video"], media.row("?"), kinds["image"]]
    return media.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", found)


@pytest.mark.parametrize(
    ("flags", "ratio"),
    [
        (TP_EP | RECOMPUTE | {"log_entropy": True}, 2.5),
        slow(TP_EP | NOTHING_RECOMPUTED | WHOLE_GROUPS, 2.5),
        slow(RECOMPUTE | WHOLE_GROUPS, 2.5),
        slow(NOTHING_RECOMPUTED | LORA | {"lora_dropout": 0.0, "micro_batch_size": 2}, 2.5),
        slow(PP | RECOMPUTE, 1.8),
        slow(PP | NOTHING_RECOMPUTED | {"freeze_vit": False, "freeze_aligner": False}, 1.8),
        slow({"expert_model_parallel_size": 2} | OVERLAPPED, 1.4),
        slow(TP_EP | {"padding_free": False, "moe_aux_loss_coeff": 0, "micro_batch_size": 2}, 2.5),
    ],
    ids=[
        "TP and EP, recomputed", "TP and EP, whole groups", "whole groups, recomputed", "LoRA, pairs",
        "PP, recomputed", "PP, trained towers", "DP and EP, overlapped", "TP, padded",
    ],
)  # fmt: skip
def test_gradients_with_a_strong_router_loss(flags, ratio, miniature, rows, tmp_path):
    flags = REPORTED | GROUPS | {"moe_aux_loss_coeff": 0.1} | flags
    run = MegatronTrainer.twice(tmp_path, miniature(QWEN3), QWEN3, rows, **flags)
    assert run.steps[1]["omni/token_ratio"] > ratio and max(run.column("omni/logprob_gap")) <= 1e-5
    assert "on   shared prefix\n  on   chunked log-probs\n  on   no old-policy pass" in run.log
    for name in {"load_balancing_loss", "entropy/entropy_mean"} & run.steps[0].keys():
        assert run.steps[1][name] == pytest.approx(run.steps[0][name], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "layout",
    [TP_EP, PP | {"micro_batch_size": 4, "num_generations": 2, "global_batch_size": 8}],
    ids=["TP and EP", "PP, mixed batches"],
)
def test_zero_variance_groups_are_skipped(layout, miniature, kinds, tmp_path):
    found = [media.row(f"<audio>{word}?", audios=kinds["audio"]["audios"]) for word in ("Easy", "Hard", "Easy", "Easy")]
    flags = COLOCATE | GROUPS | layout | {"reward_funcs": ["often_tied"], "log_rollout_offpolicy_metrics": False}
    run = MegatronTrainer.twice(
        tmp_path, miniature(QWEN3), QWEN3, media.write_rows(tmp_path / "a.jsonl", found), **flags
    )
    assert run.steps[1]["omni/tied_completions"] == 3 * run.group_size
    assert run.steps[1]["omni/token_ratio"] > 2.5 * run.group_size


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3"])
def test_other_families(family, kinds, tmp_path):
    is_text, folder = family == "qwen3", tmp_path / "model"
    found = [media.row(f"{n}{'x' * 60}?") for n in range(4)]
    found[:2] = found[:2] if is_text else [kinds["two images"], kinds["video"]]
    model, flags = (
        build_text(folder) if is_text else build_vl(folder, family),
        {"template": "qwen" if is_text else family},
    )
    rows = media.write_rows(tmp_path / "rows.jsonl", found)
    run = MegatronTrainer.twice(tmp_path, model, family, rows, **COLOCATE | GROUPS | flags | {"beta": 0.03})
    assert run.steps[1]["omni/token_ratio"] > 2 and run.steps[1].get("omni/tower_clips") == (None if is_text else 3)
