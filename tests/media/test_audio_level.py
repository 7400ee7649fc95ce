"""Audio reaches the model at librosa's level: the mean of its channels."""

import json
import time
from unittest import mock

import librosa
import numpy as np
import pytest
import soundfile

from swift_omni_grpo.media.engine import MediaEngine
from swift_omni_grpo.media.job import Clip, to_bytes
from swift_omni_grpo.settings import Settings
from swift_omni_grpo.tools.data.files import MediaFiles
from tests.media.test_as_shown import encode, pitch
from tests.media.test_timeline import decode
from tests.support import flashes, media, sources

RATE = 16000
GAINS = {
    "equal": [2, 2],
    "left only": [2, 0],
    "unequal": [1, -0.3],
    "5.1": [0.2, 0.4, 2, 1, 0, 0.1],
    "7.1": [0, 0, 2, 0, 0, 0, 0, 0],
}
FORMS = [("WAV", "PCM_U8"), ("WAV", "PCM_16"), ("WAVEX", "PCM_24"), ("WAV", "PCM_32"), ("WAV", "FLOAT"),
         ("WAV", "DOUBLE"), ("FLAC", "PCM_16"), ("OGG", "VORBIS")]  # fmt: skip


def write(path, gains, rate=RATE, form="WAV", subtype="PCM_16"):
    soundfile.write(path, np.outer(media.sweep(3, rate, 0), gains), rate, subtype, format=form)
    return str(path)


@pytest.mark.parametrize(("form", "subtype"), FORMS)
@pytest.mark.parametrize("gains", GAINS)
def test_a_file_decodes_as_in_librosa(gains, form, subtype, tmp_path):
    path = write(tmp_path / "a", GAINS[gains], RATE, form, subtype)
    np.testing.assert_allclose(
        decode("audio", path).audio[: 2 * RATE], librosa.load(path, sr=RATE)[0][: 2 * RATE], atol=1e-4
    )


@pytest.mark.parametrize("gains", GAINS)
def test_resampling_keeps_the_level(gains, tmp_path):
    path = write(tmp_path / "a.wav", GAINS[gains], 44100)
    assert decode("audio", path).audio.std() == pytest.approx(librosa.load(path, sr=RATE)[0].std(), rel=0.01)


@pytest.mark.parametrize("layout", ["stereo", "5.1"])
def test_a_videos_equal_channels_are_as_loud_as_one(layout, tmp_path):
    options = {"rate": 48000, "sound_codec": "pcm_s16le"}
    one, many = (flashes.write(tmp_path / f"{name}.mov", layout=name, **options) for name in ("mono", layout))
    np.testing.assert_allclose(decode("video", many).audio, decode("video", one).audio, atol=1e-4)


def test_what_an_earlier_release_cached_is_not_served(tmp_path):
    job = flashes.job("audio", write(tmp_path / "a.wav", GAINS["equal"]))
    (cache := tmp_path / "cache").mkdir(0o700)
    with mock.patch("swift_omni_grpo.media.job.VERSION", 3):
        (cache / f"{job.key()}.clip").write_bytes(to_bytes(Clip(audio=np.full(RATE, 1.13, np.float32))))
    engine = MediaEngine(Settings(cache_dir=cache))
    try:
        assert engine.read([job])[0].audio.max() == pytest.approx(0.8, abs=0.01)
    finally:
        engine.pool.close()


@pytest.mark.parametrize(
    ("gains", "subtype"),
    [([2.4, 2.4], "PCM_16"), (GAINS["5.1"], "PCM_16"), ([1e-4], "PCM_24"), ([5, 4], "FLOAT")],
    ids=["loud stereo", "5.1", "faint", "above full scale"],
)
def test_a_cut_span_is_that_part_of_the_recording(gains, subtype, tmp_path):
    whole = librosa.load(write(tmp_path / "a.wav", gains, subtype=subtype), sr=None)[0]
    (table := tmp_path / "rows.csv").write_text("audio,start,end,text\na.wav,1,2,x\n")
    (row,) = sources.convert(tmp_path, table).rows
    np.testing.assert_allclose(decode("audio", *row["audios"]).audio, whole[RATE : 2 * RATE], atol=1e-6)


@pytest.mark.waits
def test_a_float_span_has_the_same_name_a_second_later(tmp_path):
    """`filter` and `eval --resume` tell by these names whether a source has changed."""
    path, files = write(tmp_path / "a.wav", [5], subtype="FLOAT"), MediaFiles(tmp_path, tmp_path / "media")
    first = files.cut(path, 1, 2, print)
    time.sleep(1.1)
    assert files.cut(path, 1, 2, print) == first


def test_a_span_is_cut_from_the_default_track(tmp_path):
    encode(path := tmp_path / "dubbed.mka", "aac", (440, 2), (880, 2), default=1)
    span = MediaFiles(tmp_path, tmp_path / "media").cut(str(path), 0.5, 1.5, print)
    assert pitch(decode("audio", span).audio) == pytest.approx(880, abs=5)


def test_an_embedded_array_keeps_its_level_or_is_named(tmp_path):
    one, rows = media.sweep(0.2, RATE, 0), tmp_path / "rows.json"

    def convert(array):
        rows.write_text(json.dumps({"audio": {"array": array.tolist(), "sampling_rate": RATE}, "sentence": "x"}))
        return sources.convert(tmp_path, rows)

    np.testing.assert_allclose(decode("audio", *convert(np.stack([one, one])).rows[0]["audios"]).audio, one, atol=1e-6)
    assert "line 1: its audio is an array of integers" in convert((one * 2**15).astype(int)).output
