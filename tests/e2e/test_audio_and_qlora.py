"""Overlong audio costs its row, and a QLoRA recipe trains, through the real commands."""

import pytest

from tests.e2e.test_preemption import LAUNCHER
from tests.support import media
from tests.support.runs import COLOCATE, LORA, Trainer

pytestmark = pytest.mark.exhaustive
FAMILY = "qwen2_5_omni"


@pytest.mark.parametrize("engine", [{}, COLOCATE], ids=["transformers", "vllm"])
def test_overlong_audio_is_named_and_its_group_replaced(miniature, engine, tmp_path):
    long, video = media.wave(tmp_path / "long.wav", 45), media.clip(tmp_path / "long.mp4", 45, fps=1)
    rows = [media.row("<audio>?", audios=[long]), media.row("<video>?", videos=[video])]
    rows += [media.row("<audio>?", audios=[media.wave(tmp_path / f"{seed}.wav", 1, seed=seed)]) for seed in range(4)]
    dataset = media.write_rows(tmp_path / "rows.jsonl", rows)
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, dataset, **engine).finish()
    replaced = run.events("replaced")
    assert sorted(event["media"] for event in replaced) == [[video], [long]]
    assert all("the model's processor takes 40 s" in event["cause"] and event["row"] in run.log for event in replaced)
    assert {event["kind"] for event in replaced} == {"overlong"}
    assert run.step_numbers == [1, 2, 3] and "/long." not in str([rollout["prompts"] for rollout in run.rewarded()])


def test_a_qlora_recipe_passes_the_doctor_and_trains(miniature, videos, tmp_path):
    flags = LORA | {"quant_method": "bnb", "quant_bits": 4, "max_steps": 2}
    run = Trainer(tmp_path, miniature(FAMILY), FAMILY, videos, command=LAUNCHER[:-1], **flags).finish()
    assert "no problem found" in run.log and run.step_numbers == [1, 2] and max(run.column("grad_norm")) > 0
