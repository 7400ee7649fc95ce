"""A teacher keeps the optimizations, and its log-probs are those that it would give alone."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.test_same_mathematics import RANKS, both_ways
from tests.support import media
from tests.support.decoders import build_text
from tests.support.megatron import PP, MegatronTrainer
from tests.support.models import build_test_miniature
from tests.support.runs import COLOCATE, LORA, slow

QWEN3, QWEN2_5 = "qwen3_omni_moe", "qwen2_5_omni"
SINGLY = {"num_generations": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 12}


def teacher(family, folder):
    """Its weights are not the student's, so it has something to say."""
    weights = load_file(path := build_test_miniature(family, folder) / "model.safetensors")
    noise = torch.Generator().manual_seed(1)
    moved = {name: one * (1 + torch.randn(one.shape, generator=noise) / 4) for name, one in weights.items()}
    save_file(moved, path, metadata={"format": "pt"})
    return {"teacher_model": str(folder), "teacher_model_type": family}


@pytest.fixture(scope="module")
def rows(kinds, tmp_path_factory):
    found = [kinds[name] for name in ("video", "all three", "image")] * 2
    return media.write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", found)


@pytest.mark.parametrize(
    ("family", "flags"),
    [(QWEN2_5, {}), slow(QWEN3, LORA), slow(QWEN3, RANKS["zero3"])],
    ids=["another family", "the same, LoRA", "the same, ZeRO-3"],
)
def test_gradients_equal_those_without_the_optimizations(family, flags, miniature, rows, tmp_path):
    flags = SINGLY | teacher(family, tmp_path / "teacher") | flags
    run, _ = both_ways(tmp_path, miniature(QWEN3), QWEN3, rows, **flags)
    assert run.steps[1]["omni/token_ratio"] > 2.5
    first, second = run.column("teacher_kl")
    assert first > 1e-3 and second == pytest.approx(first, rel=1e-4)


@pytest.mark.exhaustive
def test_the_model_as_its_own_teacher_with_a_hint(miniature, kinds, tmp_path):
    found = [kinds[name] | {"teacher_prompt": f"<{name}>It is A. Which?"} for name in ("video", "image", "audio")]
    run, _ = both_ways(tmp_path, miniature(QWEN3), QWEN3, media.write_rows(tmp_path / "rows.jsonl", found), **SINGLY)
    assert run.steps[1]["omni/token_ratio"] > 2 and min(run.column("teacher_kl")) > 0


@pytest.mark.exhaustive
def test_a_text_teacher_of_another_class_that_caps_its_logits(tmp_path):
    found = media.write_rows(tmp_path / "rows.jsonl", [media.row(f"{n}: {'x' * 60}?") for n in range(3)])
    other = build_text(tmp_path / "teacher", "Gemma2", final_logit_softcapping=1.0)
    flags = SINGLY | {"teacher_model": str(other), "teacher_model_type": "gemma2", "template": "qwen"}
    run, _ = both_ways(tmp_path, build_text(tmp_path / "model"), "qwen3", found, min_lengths=1, **flags)
    assert "because of a model that alters its head's logits" in run.log and min(run.column("teacher_kl")) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "layout"), [(QWEN3, {}), (QWEN2_5, PP)], ids=["the same", "another family, PP"])
def test_megatron(family, layout, miniature, rows, tmp_path):
    flags = COLOCATE | layout | teacher(family, tmp_path / "teacher") | {"num_generations": 4, "global_batch_size": 8}
    run = MegatronTrainer.twice(tmp_path, miniature(QWEN3), QWEN3, rows, **flags)
    first, second = run.column("teacher_kl")
    assert first > 1e-3 and second == pytest.approx(first, rel=1e-4) and run.steps[1]["omni/token_ratio"] > 2
