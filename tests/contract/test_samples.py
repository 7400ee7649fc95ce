"""What the trainer keeps of each kind of media, through ms-swift's own templates."""

import math
from pathlib import Path
from unittest import mock

import torch

from swift_omni_grpo import Settings
from swift_omni_grpo.tools.report.groups import groups_of
from swift_omni_grpo.tools.report.stored_run import load
from tests.support.runs import read_lines


def keep(template, folder, settings=None, **media):
    """The lines that one rollout of two groups leaves."""
    from swift_omni_grpo.records import OmniSample
    from swift_omni_grpo.rollout.sample_log import SampleLog
    from tests.support.backend import OneRank

    backend = OneRank(folder / "omni_grpo", settings or Settings(), template=template, step=0, group_size=2)
    messages = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "a"}]
    completions = zip("abcd", [[1], [math.nan], [0], [0]], [1, -1, 0, 0], strict=True)
    SampleLog(backend, ["mine"]).keep(OmniSample(messages=messages, **media), completions, max_steps=1)
    return read_lines(folder / "omni_grpo" / "samples.jsonl")


def test_the_report_gets_the_jobs_that_the_trainer_ran(template, kinds, tmp_path, monkeypatch):
    from swift_omni_grpo.media.reading import jobs_of_row

    row = kinds["all three"]
    image, video = row["images"][0], Path(row["videos"][0])
    monkeypatch.chdir(video.parent)
    media = {"images": [{"bytes": Path(image).read_bytes()}], "videos": [video.name, [image, image]]}
    (record,) = keep(template, tmp_path, **media)
    assert [list(one.values()) for one in record["completions"]] == [["a", [1], 1], ["b", [None], -1]]
    keys = [job.key() for job in jobs_of_row(template, row | media | {"audios": []})]
    monkeypatch.chdir(tmp_path)
    assert [preview.job.key() for preview in groups_of(load(tmp_path), 1)[0].media] == keys

    (record,) = keep(template, tmp_path / "large", images=[{"bytes": bytes(10**6)}])
    assert record["media"][0]["sources"] == []
    monkeypatch.setattr("swift_omni_grpo.media.active_settings.settings", Settings(media_engine=False))
    (record,) = keep(template, tmp_path / "stock", **media)
    assert record["media"] == [
        {"kind": "image", "sources": []},
        {"kind": "video", "sources": [{"location": str(tmp_path / video.name)}]},
        {"kind": "frames", "sources": [{"location": image}] * 2},
    ]


def test_an_earlier_rollouts_completions_in_ms_swifts_log_are_passed_over():
    from swift_omni_grpo import OmniGRPOTrainer

    trainer = mock.MagicMock(_rewards_per_func=torch.tensor([[1], [0]]), args=mock.Mock(generation_batch_size=2))
    trainer._logs = {"completion": ["an earlier one", "a", "b"], "advantages": [9, 1, -1], "media": []}
    trainer.backend.gather = list
    OmniGRPOTrainer._report_on(trainer, [mock.Mock(as_row=dict, vllm_turns=())])
    assert list(trainer.sample_log.keep.call_args.args[1]) == [("a", [1], 1), ("b", [0], -1)]


def test_keeping_can_be_turned_off_and_never_stops_a_run(template, tmp_path):
    assert keep(template, tmp_path, Settings(keep_samples=False)) == []
    (tmp_path / "omni_grpo").touch()
    with mock.patch("swift_omni_grpo.rollout.sample_log.logger") as logger:
        assert keep(template, tmp_path) == []
    assert "cannot be written" in logger.warning_once.call_args.args[0]
