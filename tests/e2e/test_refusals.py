"""What would make the rollout differ from the policy stops the run before the next optimizer step, by name."""

import pytest
import requests

from tests.support import media
from tests.support.runs import Trainer, slow

pytestmark = pytest.mark.xdist_group("qwen2_5")


@pytest.mark.parametrize(
    ("side", "fault", "cause"),
    [
        slow("trainer", "drop-bucket", "Bucket 2 of 2, which begins with thinker."),
        ("trainer", "flip-byte", "Checksum mismatch: thinker.model.layers."),
        slow("trainer", "rename", "_renamed"),
        slow("server", "load", "RuntimeError: injected failure"),
    ],
)
def test_a_damaged_sync(qwen2_5_server, side, fault, cause, videos, tmp_path):
    server = qwen2_5_server
    run = Trainer.on(server, tmp_path, videos, env={"SWIFT_UPDATE_WEIGHTS_BUCKET_SIZE": 1})
    run.pause_after_rollout(1)
    with run.paused():
        (run if side == "trainer" else server).inject(fault, "raise")
    run.fail()
    assert len(run.steps) == 1
    assert "SyncError" in run.log and cause in run.log and "worker 0" in run.log

    body = {"infer_requests": [media.row("Which?")]}
    refusal = requests.post(f"{server.url}/infer/", json=body, timeout=60)
    assert refusal.status_code == 500 and "half applied" in refusal.text
    assert server.health() == 200 and server.status()["engines"][0]["weight_version"] is None


def test_a_media_setting_on_one_side_only(qwen2_5_server, videos, tmp_path):
    run = Trainer.on(qwen2_5_server, tmp_path, videos, env={"FPS": 4}).fail()
    assert "FPS is 4.0 on the trainer and 2.0 on the server" in run.log and not run.steps
    assert "Traceback" not in run.log


def test_different_tokens_whatever_their_cause(qwen2_5_server, videos, tmp_path):
    run = Trainer.on(qwen2_5_server, tmp_path, videos, env={"FPS": 8, "OMNI_GRPO_MEDIA_CHECK": False}).fail()
    assert "different tokens for the row '<video>Which?' with " in run.log and not run.steps
    assert "trainer: '<|VIDEO|>' x8 '<|AUDIO|>'" in run.log and "vLLM:    '<|AUDIO|>'" in run.log


def test_equal_tokens_from_different_pixels_raise_the_drift_alarm(qwen2_5_server, tmp_path):
    """A relative path, which names another picture in the trainer's folder than in the server's."""
    for seed, folder in enumerate((tmp_path, qwen2_5_server.folder)):
        media.picture(folder / "mine.png", 112, 112, seed)
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("<image>?", images=["mine.png"])] * 2)
    run = Trainer.on(qwen2_5_server, tmp_path, rows, max_steps=5).fail()
    assert not run.steps and "no update was made from it" in run.log
    assert (
        "ParityError: The rollout does not match" in run.log and "most in the row '<image>?' with mine.png" in run.log
    )
    assert [event["cause"][:12] for event in run.events("gave_up")] == ["ParityError:"]


@pytest.mark.exhaustive
def test_a_file_that_only_the_trainer_can_see(qwen2_5_server, kinds, tmp_path):
    media.picture(tmp_path / "local.png", 64, 64)
    rows = media.write_rows(tmp_path / "rows.jsonl", [kinds["text"], media.row("<image>?", images=["local.png"])])
    run = Trainer.on(qwen2_5_server, tmp_path, rows).fail()
    assert "vLLM cannot serve the row '<image>?' with local.png" in run.log and "must see the same files" in run.log
