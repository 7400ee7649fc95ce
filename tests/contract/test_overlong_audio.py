"""Audio beyond the feature extractor's window is never cut unnamed."""

import json
from copy import copy

import numpy as np
import pytest
import transformers

from swift_omni_grpo.errors import OverlongAudio
from swift_omni_grpo.media.audio_window import encoding_a_row
from swift_omni_grpo.media.probe import encode
from swift_omni_grpo.tools.doctor.prompt_size import inputs_of, measure
from tests.media import test_as_shown
from tests.support import media
from tests.support.doctor import diagnose, summary, write_recipe
from tests.unit.test_cli import invoke

WINDOWS = {"qwen2_5_omni": 40, "qwen2_audio": 30}  # seconds, in the miniatures


def audio_row(path, seconds):
    return media.row("<audio>Which?", audios=[media.wave(path, seconds)])


def both_ways(template, row):
    """As a run encodes a row, and as the doctor measures it."""
    template = copy(template)
    template.mode, template.max_length = "transformers", None
    return lambda: len(encode(template, row)["input_ids"]), lambda: measure(template, inputs_of(row)).tokens


@pytest.mark.parametrize(("name", "window"), WINDOWS.items())
def test_the_window_is_the_processors(configured, name, window, tmp_path):
    template = configured(name).get_template()
    test_as_shown.encode(padded := tmp_path / "a.m4a", "aac", (440, window), rate=44100)
    for row in (audio_row(tmp_path / "fits.wav", window), media.row("<audio>?", audios=[str(padded)])):
        assert len({way() for way in both_ways(template, row)}) == 1
    for way in both_ways(template, audio_row(tmp_path / "long.wav", window + 0.05)):
        with pytest.raises(OverlongAudio, match=f"lasts {window}.05 s, and the model's processor takes {window} s"):
            way()


def test_a_videos_track_counts_but_not_the_silence_in_its_place(configured, tmp_path):
    template = configured("qwen2_5_omni").get_template()
    loud, silent = (media.clip(tmp_path / f"{sound}.mp4", 42, fps=1, sound=sound) for sound in ("own", None))
    assert len({way() for way in both_ways(template, media.row("<video>?", videos=[silent]))}) == 1
    for way in both_ways(template, media.row("<video>?", videos=[loud])):
        with pytest.raises(OverlongAudio):
            way()


def test_a_processor_without_a_window_takes_all(configured, tmp_path):
    template = configured("qwen3_omni_moe").get_template()
    assert all(way() > 13 * 45 for way in both_ways(template, audio_row(tmp_path / "long.wav", 45)))


def test_audio_for_vllms_own_processor_is_checked_too(configured, tmp_path, monkeypatch):
    template = configured("qwen2_audio").get_template()
    monkeypatch.setattr("swift_omni_grpo.models.qwen2_audio.Qwen2Audio.fits_vllm", False)
    assert encode(template, audio_row(tmp_path / "fits.wav", 30), "vllm")["audios"]
    with pytest.raises(OverlongAudio):
        encode(template, audio_row(tmp_path / "long.wav", 31), "vllm")


@pytest.mark.parametrize("name", ["WhisperFeatureExtractor", "Gemma3nAudioFeatureExtractor"])
def test_any_extractor_is_watched_but_only_for_a_row(configured, name):
    configured("qwen2_audio")
    extractor, samples = getattr(transformers, name)(), [np.zeros(31 * 16000, np.float32)]
    extractor(samples, sampling_rate=16000)
    with encoding_a_row(), pytest.raises(OverlongAudio, match="takes 30 s"):
        extractor(samples, sampling_rate=16000)


@pytest.mark.parametrize("name", WINDOWS)
def test_eval_and_the_doctor_name_the_row(miniature, name, tmp_path):
    rows = media.write_rows(tmp_path / "rows.jsonl", [audio_row(tmp_path / f"{s}.wav", s) for s in (1, 45)])
    flags = f"--model_type {name} --torch_dtype float32 --max_new_tokens 1 --reward_funcs omni_choice".split()
    result = invoke("eval", miniature(name), "--dataset", rows, "--output", tmp_path / "out.json", *flags)
    record = json.loads((tmp_path / "out.json").read_text())
    assert record["rows_scored"] == 1 and [row["line"] for row in record["bad_rows"]] == [2]
    assert "line 2: its audio lasts 45.00 s" in result.output
    found = diagnose(write_recipe(tmp_path, miniature(name), name, rows))
    assert "error sound-cut" in summary(found) and "line 2: its audio lasts 45.00 s" in found.render()
