"""The media engine behind ms-swift's template."""

import base64
from pathlib import Path
from unittest import mock

import pytest
import torch

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.patches import media_decoding
from tests.support import media


def encode(template, row):
    template.set_mode("transformers")
    return template.encode(dict(row))


def assert_same(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys() and ours["input_ids"] == theirs["input_ids"]
    for name, value in ours.items():
        if isinstance(value, torch.Tensor):
            assert (value - theirs[name]).abs().float().mean() <= (tolerance if name == "input_features" else 0), name


def test_the_model_gets_what_stock_gives_it(template, kinds, monkeypatch, tmp_path):
    frames = [media.picture(tmp_path / f"{seed}.png", 64, 96, seed) for seed in range(3)]
    rows = [*kinds.values(), kinds["video"] | {"chat_template_kwargs": {"nframes": 2}}]
    ours = [encode(template, row) for row in rows]
    monkeypatch.setattr(template, "use_audio_in_video", False)
    listed = encode(template, frame_row := media.row("<video>?", videos=[frames]))

    monkeypatch.setenv("SWIFT_AUDIO_LOAD_BACKEND", "soundfile_pyav")
    monkeypatch.setattr("qwen_omni_utils.v2_5.vision_process.get_video_reader_backend", lambda: "decord")
    monkeypatch.setattr(media_decoding, "jobs_of", lambda *_: [])
    assert_same(listed, encode(template, frame_row))
    monkeypatch.setattr(template, "use_audio_in_video", True)
    for row, encoded in zip(rows, ours, strict=True):
        assert_same(encoded, encode(template, row), tolerance=1e-3)


def test_every_way_to_name_a_file(template, kinds, monkeypatch):
    path = Path(kinds["video"]["videos"][0])
    text = base64.b64encode(path.read_bytes()).decode()
    monkeypatch.setenv("ROOT_IMAGE_DIR", str(path.parent))
    expected = encode(template, kinds["video"])
    for spelling in (f"file://{path}", f" {path}\n", path.name, text, f"data:video/mp4;base64,{text}"):
        assert_same(encode(template, kinds["video"] | {"videos": [spelling]}), expected)
    (image,) = kinds["image"]["images"]
    for record in ({"bytes": Path(image).read_bytes(), "path": None}, {"bytes": None, "path": image}):
        assert_same(encode(template, kinds["image"] | {"images": [record]}), encode(template, kinds["image"]))


def test_a_missing_path_that_looks_like_base64_keeps_its_name(template):
    with pytest.raises(MediaError, match=r"/data/clip\.mp4: it does not exist"):
        encode(template, media.row("<video>?", videos=["data/clip.mp4"]))


def test_install_is_enough_for_a_plain_template(stock):
    assert stock["after install()"] == "MediaError"


def test_a_group_shares_one_decode_and_one_processor_pass(template, family, tmp_path):
    row = media.row("<video>?", videos=[media.clip(tmp_path / "new.mp4", seed=77)])
    processor = template.processor
    media_decoding.engine().take_counts()
    with mock.patch.object(
        processor.video_processor, "preprocess", wraps=processor.video_processor.preprocess
    ) as passes:
        for _ in range(8):
            encode(template, row)
    assert passes.call_count == 1 and media_decoding.engine().take_counts() == {"decodes": 1}
