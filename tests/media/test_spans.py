"""A span shows the same moment as the whole clip does, in the forms that real files take."""

import numpy as np
import pytest

from swift_omni_grpo.media import decode, timeline, video
from swift_omni_grpo.media.span import Span, split
from tests.support import flashes, media

FORMS = {
    "plain.mp4": {},
    "short-gop.mp4": {"codec_options": {"g": "7", "bf": "3"}},
    "open-gop.mkv": {"codec_options": {"x264-params": "keyint=10:open-gop=1:scenecut=0"}},
    "late-clock.ts": {"offset": 100.0, "codec_options": {"g": "15"}},
    "vp9.webm": {"codec": "libvpx-vp9", "sound_codec": "libopus", "rate": 48000},
    "reordered.avi": {"sound_codec": "pcm_s16le"},
    "variable-rate.mp4": {"times": np.r_[0:2:0.5, 2:4:0.05, 4:6:0.25]},
    "late-video.mkv": {"times": np.r_[1:6:0.05]},
    "turned.mp4": {"rotation": 90},
}


def fetch(kind, path, request=None, **fields):
    whole = decode.decode(flashes.job("video", path, request=request or {}), 1)
    _, span = split(Span(origin=float(whole.window[0]), pixels=64 * 96, **fields).of("x"))
    return decode.decode(flashes.job(kind, path, span=span), 1)


def loud(audio):
    (places,) = np.nonzero(np.abs(audio) > 0.2)
    return places[[0, -1]] / 16000


@pytest.mark.parametrize("name", FORMS)
def test_the_flash_and_the_beep_are_where_the_whole_clip_has_them(name, tmp_path):
    path = flashes.write(tmp_path / name, **FORMS[name])
    whole = decode.decode(flashes.job("video", path), 1)
    start = whole.times[whole.frames[:, 1].mean((1, 2)) > 200][0]
    clip = fetch("video", path, start=round(start) - 0.5, end=round(start) + 1, frames=6)
    assert (clip.frames[:, 1].mean((1, 2)) > 200).tolist() == [False, False, True, True, False, False]
    assert clip.fps == pytest.approx(4) and len(clip.audio) == 24000
    assert loud(clip.audio) + round(start) - 0.5 == pytest.approx(loud(whole.audio), abs=0.01)
    assert np.array_equal(fetch("audio", path, start=round(start) - 0.5, end=round(start) + 1).audio, clip.audio)


def test_times_count_from_the_start_of_the_rows_own_window(tmp_path):
    path = flashes.write(tmp_path / "a.mp4")
    clip = fetch("video", path, {"video_start": 2, "video_end": 5}, start=1, end=2, frames=4)
    assert (clip.frames[:, 1].mean((1, 2)) > 200).tolist() == [True, True, False, False]


def test_a_crop_of_a_frame_is_enlarged(tmp_path):
    image = fetch("image", flashes.write(tmp_path / "a.mp4"), start=3.2, box=(0, 0, 1 / 3, 1 / 4)).frames
    height, width, _ = image.shape
    assert width > 64 and height * width <= 64 * 96
    assert image[:, : width // 3, 1].mean() < 30 and image[:, -width // 3 :, 1].mean() > 220, "red, then white"


def test_a_span_of_an_audio_file_is_a_slice_of_it(tmp_path):
    path = media.wave(tmp_path / "a.mp3", 4, 44100)
    whole = decode.decode(flashes.job("audio", path), 1)
    span = {"start": 1.5, "end": 2.25, "origin": whole.window[0]}
    assert np.array_equal(decode.decode(flashes.job("audio", path, span=span), 1).audio, whole.audio[24000:36000])


@pytest.mark.parametrize("name", ["long.mp4", "long.mkv", "long.ts"])
def test_only_the_packets_near_a_span_are_read(name, tmp_path, monkeypatch):
    path = flashes.write(tmp_path / name, times=np.r_[0:300:0.5], codec_options={"g": "10"}, sound=None)
    read, packets = [], timeline.packets
    for module in (timeline, video):
        monkeypatch.setattr(module, "packets", lambda *given: (read.append(1) or one for one in packets(*given)))
    decode.decode(flashes.job("video", path, span={"start": 200, "end": 202, "frames": 2, "pixels": 4096}), 1)
    assert 0 < len(read) < 300, "of the 600 that each of its two passes would read"
