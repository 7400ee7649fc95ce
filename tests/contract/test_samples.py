"""What the trainer keeps of each kind of media, through ms-swift's own templates."""

import functools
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
    SampleLog(backend, ["mine"]).keep(
        OmniSample(messages=messages, **media), [(*one, []) for one in completions], max_steps=1
    )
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


def test_the_kept_completions_are_this_rollouts_own():
    from swift_omni_grpo import OmniGRPOTrainer
    from swift_omni_grpo.records import OmniSample

    trainer = mock.MagicMock(_logs={"completion": ["an earlier one"], "advantages": [9]})
    trainer.backend.gather, trainer.backend.rank, trainer.template.safe_decode = list, 0, lambda ids: chr(*ids)
    trainer.backend.group_size = 2
    trainer._text_of = functools.partial(OmniGRPOTrainer._text_of, trainer)
    samples = [
        OmniSample(messages=[{"role": "assistant", "content": content}], advantages=torch.tensor(advantage))
        for content, advantage in (("a", 1), ({"token_ids": [ord("b")]}, -1))
    ]
    OmniGRPOTrainer._keep_scores(trainer, samples, torch.tensor([[1], [0]]))
    OmniGRPOTrainer._report_on(trainer, samples, 1)
    assert list(trainer.sample_log.keep.call_args.args[1]) == [("a", [1], 1, []), ("b", [0], -1, [])]


def test_a_sample_names_the_step_of_the_last_sync_even_after_later_updates():
    from swift_omni_grpo.backends.mixin import GuardedMixin
    from swift_omni_grpo.records import OmniSample, failed_output
    from swift_omni_grpo.rollout.rollouts import Rollouts
    from swift_omni_grpo.utils.rows import RowFailure

    trainer, backend = GuardedMixin(), mock.MagicMock(step=3)
    trainer.rollouts, outputs = Rollouts(backend, mock.Mock(), None, None), [failed_output(RowFailure("server", ""))]
    trainer.rollouts.sync()
    backend.step = 4
    (sample,) = trainer._postprocess_rollout_outputs([OmniSample(messages=[])], outputs)
    assert sample.weights_version == 3


def test_keeping_can_be_turned_off_and_never_stops_a_run(template, tmp_path):
    assert keep(template, tmp_path, Settings(keep_samples=False)) == []
    (tmp_path / "omni_grpo").touch()
    with mock.patch("swift_omni_grpo.rollout.sample_log.logger") as logger:
        assert keep(template, tmp_path) == []
    assert "cannot be written" in logger.warning_once.call_args.args[0]
