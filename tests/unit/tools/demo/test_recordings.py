"""Folders of recordings, as the speech demo takes them."""

import pytest

from swift_omni_grpo.errors import ConfigError
from swift_omni_grpo.tools.demo.recordings import split
from tests.support import media


def fill(folder, labels=("dog", "狗 叫"), takes=10):
    for label in labels:
        (folder / label).mkdir(parents=True)
        for name in [*(f"{take}.WAV" for take in range(takes)), "._0.wav", "notes.txt"]:
            (folder / label / name).touch()
    return folder


def test_a_fifth_of_each_label_is_held_out(tmp_path):
    train, held_out = split(fill(tmp_path))
    assert sorted(label for _, label in held_out) == ["dog", "dog", "狗 叫", "狗 叫"]
    assert len(train) == 16 and not set(train) & set(held_out)


def test_a_test_folder_is_held_out_whole(tmp_path):
    fill(tmp_path / "Train"), fill(tmp_path / "Test", takes=3)
    train, held_out = split(tmp_path)
    assert (len(train), {file.parts[-3] for file, _ in held_out}, len(held_out)) == (20, {"Test"}, 6)


def test_a_folder_that_cannot_serve_is_named_with_the_layout(tmp_path):
    with pytest.raises(ConfigError, match=r"is not a folder.*for each label"):
        split(tmp_path / "gone")
    with pytest.raises(ConfigError, match=r"0 recordings of 0 labels.*for each label"):
        split(fill(tmp_path / "flat") / "dog")
    fill(tmp_path / "train"), fill(tmp_path / "test", ["cat"])
    with pytest.raises(ConfigError, match="for the label 'cat'"):
        split(tmp_path)


def test_a_recording_beyond_the_models_window_is_named_and_left_out(tmp_path, capsys):
    for at in range(24):
        (tmp_path / "ab"[at % 2]).mkdir(exist_ok=True)
        media.wave(tmp_path / "ab"[at % 2] / f"{at}.wav", 0.1 if at else 11)
    assert sum(map(len, split(tmp_path))) == 23
    assert f"Left out {tmp_path}/a/0.wav: it lasts 11.0 s" in capsys.readouterr().err
