"""A model outside the Omni families, through real vLLM, with the guards that do not depend on the model."""

import pytest

from swift_omni_grpo.media import settings as stored
from tests.support import media
from tests.support.qwen3_5 import SPECIAL, build_qwen3_5
from tests.support.runs import COLOCATE, MEDIA, Trainer

PLACEHOLDERS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


@pytest.mark.exhaustive
def test_qwen3_5_trains_on_text_images_and_video(kinds, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds[name] for name in ("text", "image", "video")])
    flags = COLOCATE | {
        "template": "qwen3_5",
        "torch_dtype": "bfloat16",  # the only type in which vLLM has linear attention on a CPU
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "learning_rate": 1e-2,
        "max_completion_length": 2,
        "max_steps": 2,
        "save_strategy": "steps",
        "save_only_model": True,
    }
    model = build_qwen3_5(tmp_path / "model", also_favoured=PLACEHOLDERS)
    env = {"FORCE_QWENVL_VIDEO_READER": "decord"}  # which needs no FFmpeg on the machine
    run = Trainer(tmp_path, model, "qwen3_5", rows, env=env, **flags).finish()
    sampled = {token for rollout in run.rewarded() for tokens in rollout["tokens"] for token in tokens}
    assert sampled and sampled.isdisjoint(SPECIAL[name] for name in PLACEHOLDERS)
    assert stored.load(run.output / "checkpoint-2").items() >= MEDIA.items()
    assert {prompt[0] for prompt in run.rewarded()[0]["prompts"]} == {"Which letter?", "<image>Which?", "<video>Which?"}
    assert "different tokens" not in run.log
    assert min(run.column("grad_norm")) > 0 and run.column("omni/skipped_steps") == [0, 0]
    # The first step changes the policy beyond recognition, and vLLM follows it.
    before, after = run.column("rollout_correction/training_log_ppl")
    assert after - before > 1 and max(run.column("omni/logprob_gap")) < 0.1
