"""Bad media costs a row, and a good clip is decoded once, through the real commands."""

import os
from pathlib import Path

import pytest

from tests.support import media
from tests.support.report import assert_reports
from tests.support.runs import Trainer, read_lines, wait_for


@pytest.mark.xdist_group("qwen2_5")
def test_bad_files_among_good_ones_and_a_resume(qwen2_5_server, cache_folder, tmp_path):
    good = [media.clip(tmp_path / f"{seed}.mp4", seed=20 + seed, sound="own" if seed else None) for seed in range(7)]
    bad = media.bad_videos(tmp_path)
    files = [*good[:6], *bad, good[6]]
    rows = media.write_rows(tmp_path / "rows.jsonl", [media.row("<video>Which?", videos=[file]) for file in files])
    held_out = media.write_rows(tmp_path / "val.jsonl", [media.row("<video>?", videos=[f]) for f in (good[1], bad[1])])
    flags = {"dataset_shuffle": False, "train_dataloader_shuffle": False, "per_device_train_batch_size": 6}
    flags |= {
        "val_dataset": [str(held_out)],
        "per_device_eval_batch_size": 4,
        "eval_strategy": "steps",
        "eval_steps": 4,
    }
    flags |= {
        "save_strategy": "steps",
        "save_steps": 4,
        "log_completions": True,
        "env": {"OMNI_GRPO_DECODE_TIMEOUT": 5},
    }
    cached = set(cache_folder.glob("*.clip"))
    run = Trainer.on(qwen2_5_server, tmp_path / "first", rows, max_steps=4, **flags)
    run.pause_after_rollout(1)
    with run.paused():
        wait_for(lambda: len(set(cache_folder.glob("*.clip")) - cached) == 6, 30, "the second batch to be prefetched")
    run.finish().assert_on_policy([1, 2, 3, 4])
    assert_reports(run.output)

    assert [Path(prompt[1][0]).name for prompt in run.rewarded()[1]["prompts"][::2]] == ["3.mp4", "4.mp4", "5.mp4"]
    assert sum(run.column("omni/decodes")) == len(files), "trainer and server together, over 24 samples"
    assert min(run.column("omni/cache_hits")[:2]) >= 3 and run.column("omni/silent_videos")[0] == 1
    assert all(
        run.steps[1][f"omni/seconds/{phase}"] > 0
        for phase in ("decode", "sync", "rollout", "reward", "forward", "backward")
    )
    assert sorted(record["file"] for record in run.quarantined) == sorted(bad)
    assert all(record["row"].endswith(record["file"]) and record["file"] in run.log for record in run.quarantined)
    assert read_lines(run.output / "completions.jsonl")[0]["media"] == [[file] for file in good[:3] for _ in range(2)]
    (evaluation, *_) = (line for line in read_lines(run.output / "logging.jsonl") if "eval_reward" in line)
    assert evaluation["eval_omni/failed_groups"] == 1
    assert [prompt[1] or None for prompt in run.rewarded()[4]["prompts"]].count(None) == 2

    media.clip(mended := Path(bad[1]), seed=30)
    for entry in cache_folder.glob("*.clip"):
        entry.unlink()
    flags |= {"resume_from_checkpoint": str(run.output / "checkpoint-4"), "eval_strategy": "no", "save_strategy": "no"}
    resumed = Trainer.on(qwen2_5_server, tmp_path / "resumed", rows, max_steps=8, **flags).finish()
    resumed.assert_on_policy([5, 6, 7, 8])
    assert sum(resumed.column("omni/decodes")) == len(good) + 1, "of the bad files, only the mended one is tried"
    assert resumed.rewarded()[2]["prompts"][2][1] == [os.fspath(mended)]


@pytest.mark.exhaustive
def test_a_wrong_media_root_stops_the_run_at_once(miniature, tmp_path):
    rows = [media.row("<video>Which?", videos=[f"clips/{number:04}.mp4"]) for number in range(100)]
    dataset, family = media.write_rows(tmp_path / "rows.jsonl", rows), "qwen2_5_omni"
    run = Trainer(tmp_path, miniature(family), family, dataset, env={"ROOT_IMAGE_DIR": "/no/such/root"}).fail()
    assert not run.steps and "rows with media could be read. The last was /no/such/root/clips/" in run.log
