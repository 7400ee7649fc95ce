"""Frames and audio stay together, whatever the form of the file."""

from fractions import Fraction
from unittest import mock

import av
import numpy as np
import pytest
import soundfile
from PIL import Image
from qwen_omni_utils import vision_process

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.media import decode as decoder
from tests.support import flashes, media
from tests.support.flashes import job

OPEN_GOPS = {"x264-params": "keyint=12:min-keyint=12:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}
X265 = {"x265-params": "log-level=none:keyint=15:pools=none"}
FAST_THEN_SLOW = np.concatenate([np.arange(0, 1, 1 / 120), np.arange(1, 6, 1 / 10)])
SLOW_THEN_FAST = np.concatenate([[0, 2.5], np.arange(3, 6, 1 / 30)])


def decode(kind, *sources, **changes):
    with mock.patch.dict(vars(vision_process)):  # a worker may keep its changes; this process may not
        return decoder.decode(job(kind, *sources, **changes), threads=2)


def moments(clip, rate=16000):
    """When the flash and the beep begin, as the model is told."""
    brightness = clip.frames[:, 2, -8:, :].mean((1, 2))
    return np.argmax(brightness > 200) / clip.fps, np.argmax(np.abs(clip.audio) > 0.4 * np.abs(clip.audio).max()) / rate


FORMS = {
    "plain": ("mp4", {}),
    "open groups of pictures": ("mp4", {"codec_options": OPEN_GOPS}),
    "intra refresh": ("mp4", {"codec_options": {"x264-params": "intra-refresh=1:keyint=10:bframes=0"}}),
    "variable rate, fast then slow": ("mp4", {"times": FAST_THEN_SLOW}),
    "variable rate, slow then fast": ("mkv", {"times": SLOW_THEN_FAST}),
    "late audio": ("mp4", {"sound": (2, 6)}),
    "late audio in Matroska": ("mkv", {"sound": (2.5, 6)}),
    "short audio": ("mp4", {"sound": (0, 4)}),
    "a gap in the audio": ("mkv", {"gap": (1, 2.5), "sound_codec": "pcm_s16le"}),
    "late frames": ("mkv", {"times": np.arange(2, 6, 0.05)}),
    "both streams offset": ("ts", {"offset": 100}),
    "both streams offset in MP4": ("mp4", {"offset": 7}),
    "fragmented MP4": ("mp4", {"options": {"movflags": "frag_keyframe+empty_moov+delay_moov"}}),
    "AVI": ("avi", {"codec": "mpeg4", "sound_codec": "pcm_s16le"}),
    "AV1": ("mp4", {"codec": "libsvtav1"}),
    "VP9 and Opus": ("webm", {"codec": "libvpx-vp9", "sound_codec": "libopus", "rate": 48000}),
    "HEVC, 10 bits": ("mp4", {"codec": "libx265", "pixels": "yuv420p10le", "codec_options": X265}),
    "H.264, 10 bits": ("mkv", {"pixels": "yuv420p10le"}),
    "16-bit stereo PCM": ("mov", {"sound_codec": "pcm_s16le", "layout": "stereo", "loud": [0]}),
    "24-bit PCM at 44.1 kHz": ("mov", {"sound_codec": "pcm_s24le", "rate": 44100}),
    "unsigned PCM at 8 kHz": ("mkv", {"sound_codec": "pcm_u8", "rate": 8000}),
    "5.1, centre only": ("mp4", {"layout": "5.1", "loud": [2], "rate": 48000}),
    "7.1, centre only": ("mkv", {"layout": "7.1", "loud": [2], "sound_codec": "flac"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_flash_and_beep_are_both_at_three_seconds(form, tmp_path):
    suffix, options = FORMS[form]
    clip = decode("video", flashes.write(tmp_path / f"clip.{suffix}", **options))
    flash, beep = moments(clip)
    assert flash == pytest.approx(3, abs=0.11) and beep == pytest.approx(3, abs=0.07)
    assert len(clip.frames) / clip.fps == pytest.approx(6, abs=0.1) and len(clip.audio) / 16000 == pytest.approx(
        6, abs=0.15
    )
    channels = av.AudioLayout(options.get("layout", "mono")).nb_channels  # of which one beeps
    assert np.abs(clip.audio).max() == pytest.approx(0.5 / channels, rel=0.12)
    assert not clip.made_up_audio


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return flashes.write(tmp_path_factory.mktemp("plain") / "plain.mp4", options={"movflags": "faststart"})


def test_an_edit_list_hides_what_it_cuts(plain, tmp_path):
    clip = decode("video", flashes.cut_without_encoding(plain, tmp_path / "cut.mp4", 2))
    assert moments(clip) == pytest.approx((1, 1), abs=0.11)
    assert (len(clip.frames), round(len(clip.audio) / 16000)) == (40, 4)


@pytest.mark.parametrize(("start", "end"), [(2, 5), (2.5, None), (None, 4), (1, 99)])
def test_video_start_and_end_cut_the_audio_too(plain, start, end):
    request = {name: value for name, value in (("video_start", start), ("video_end", end)) if value}
    clip = decode("video", plain, request=request)
    assert moments(clip) == pytest.approx((3 - (start or 0),) * 2, abs=0.12)
    assert len(clip.audio) / 16000 == pytest.approx(min(end or 6, 6) - (start or 0), abs=0.05)


@pytest.mark.parametrize(("degrees", "corner"), [(90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_a_rotated_clip_is_upright(degrees, corner, tmp_path):
    frame = decode("video", flashes.write(tmp_path / "turned.mov", rotation=degrees)).frames[0]
    assert frame.shape == ((3, 64, 96) if degrees == 180 else (3, 96, 64))
    assert frame[(0, *corner)] > 200 > frame[(1, *corner)]


def test_a_clip_without_audio_gets_silence_of_its_length(tmp_path):
    path = flashes.write(tmp_path / "mute.mp4", sound=None)
    clip = decode("video", path)
    assert clip.made_up_audio and len(clip.audio) == 6 * 16000 and not clip.audio.any()
    assert decode("video", path, rate=None).audio is None


def test_a_single_frame_is_repeated(tmp_path):
    frames = decode("video", flashes.write(tmp_path / "one.mp4", times=[0], sound=None)).frames
    assert len(frames) == 2 and np.array_equal(*frames)


def test_a_stream_without_timestamps_is_counted(tmp_path):
    clip = decode("video", flashes.write(tmp_path / "raw.h264", fps=25, sound=None))
    assert moments(clip)[0] == pytest.approx(3, abs=0.11)


@pytest.mark.parametrize("backend", ["pyav", "decord"])
@pytest.mark.parametrize(
    "asked",
    [
        {},
        {"nframes": 6},
        {"fps": 0.7, "max_pixels": 9000},
        {"video_start": 0.9, "video_end": 3.1},
        {"total_pixels": 10**5},
        {"min_pixels": 40000},
        {"resized_height": 70, "resized_width": 100},
    ],
    ids=str,
)
def test_ordinary_frames_are_bit_identical_to_stocks(asked, backend, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "ordinary.mp4"
    if not path.exists():
        with av.open(str(path), "w") as container:
            stream = container.add_stream("libx264", rate=Fraction(30000, 1001), options={"g": "25"})
            stream.width, stream.height = 208, 120
            texture = media.noise(0, 120, 400, 3)
            for step in range(130):
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(texture[:, step : step + 208].copy(), format="rgb24"))
                )
            container.mux(stream.encode(None))
    clip = decode("video", path, request=asked, backend=backend)
    with mock.patch.dict(
        vars(vision_process), job("video").options["constants"], get_video_reader_backend=lambda: "decord"
    ):
        frames, fps = vision_process.fetch_video({"video": str(path), **asked}, 16, return_video_sample_fps=True)
    assert np.array_equal(clip.frames, frames.numpy()) and clip.fps == pytest.approx(fps, rel=1e-12)


@pytest.mark.parametrize("name", ["stereo.mp4", "mono.mp4", "mono.wav", "mono.flac", "mono.mp3"])
def test_ordinary_audio_is_stocks(name, tmp_path):
    from swift.template.vision_utils import _load_audio_soundfile_pyav

    if name.endswith("mp4"):
        path = flashes.write(tmp_path / name, layout=name[:-4], rate=44100)
    else:
        soundfile.write(path := str(tmp_path / name), media.sweep(2, 22050, 0), 22050)
    ours = decode("video" if name.endswith("mp4") else "audio", path).audio
    stock, _ = _load_audio_soundfile_pyav(path, sr=16000)
    stock /= 2**0.5 if "stereo" in name else 1  # unlike librosa, this reader downmixes as FFmpeg does when it resamples
    assert abs(len(ours) - len(stock)) <= 32
    assert np.abs(ours[: len(stock) - 32] - stock[:-32]).max() < 1e-3


def test_a_list_of_frames_is_a_video(tmp_path):
    frames = [media.picture(tmp_path / f"{seed}.png", 64, 64, seed) for seed in range(3)]
    clip = decode("frames", *frames)
    assert (len(clip.frames), clip.fps, clip.made_up_audio) == (4, 10, True)
    with pytest.raises(MediaError, match=r"gone\.png: it does not exist"):
        decode("frames", frames[0], tmp_path / "gone.png")


def cut_short(source, path):
    with open(source, "rb") as file:
        content = file.read()
    path.write_bytes(content[: len(content) * 2 // 3])


BAD = {
    "truncated, index first": (lambda plain, path: cut_short(plain, path), "truncated"),
    "truncated, index last": (lambda _, path: cut_short(flashes.write(path), path), "cannot be read as video"),
    "truncated Matroska": (lambda _, path: cut_short(flashes.write(path.with_suffix(".mkv")), path), "truncated"),
    "empty": (lambda _, path: path.touch(), "it is empty"),
    "HTML": (lambda _, path: path.write_text("<html>403 Forbidden</html>" * 50), "cannot be read as video"),
    "missing": (lambda _, path: None, "it does not exist"),
    "a folder": (lambda _, path: path.mkdir(), "Is a directory"),
    "audio only": (lambda _, path: soundfile.write(path, np.zeros(9000), 8000, format="WAV"), "it has no video track"),
    "a playlist": (lambda plain, path: path.write_text(f"ffconcat version 1.0\nfile {plain}\n"), "cannot be read"),
}


@pytest.mark.parametrize("form", BAD)
def test_a_bad_file_is_named_with_its_cause(form, plain, tmp_path):
    make, reason = BAD[form]
    make(plain, path := tmp_path / "bad.mp4")
    with pytest.raises(MediaError, match=f"^{path}: .*{reason}"):
        decode("video", path)


@pytest.mark.parametrize(
    ("kind", "limit", "name"),
    [
        ("video", {"max_bytes": 1000}, "MAX_MEDIA_GB"),
        ("video", {"max_pixels": 6000}, "96 x 64.*MAX_MEDIA_MEGAPIXELS"),
        ("video", {"max_seconds": 5}, "lasts 6 s.*MAX_MEDIA_SECONDS"),
        ("audio", {"max_seconds": 5}, "MAX_MEDIA_SECONDS"),
        ("video", {"request": {"video_start": 50}}, "cannot be sampled"),
    ],
)
def test_a_limit_is_refused_before_anything_is_decoded(kind, limit, name, plain):
    no_video = mock.patch.multiple("swift_omni_grpo.media.video", FramePicker=None, AudioTrack=None)
    with no_video, mock.patch.object(decoder, "AudioTrack", None), pytest.raises(MediaError, match=name):
        decode(kind, plain, **limit)


def test_bad_images_and_audio(tmp_path):
    Image.new("RGB", (300, 300)).save(tmp_path / "large.png")
    cut_short(media.picture(tmp_path / "whole.png", 64, 64), tmp_path / "cut.png")
    soundfile.write(tmp_path / "nan.wav", np.full(9000, np.nan), 16000, subtype="FLOAT")
    soundfile.write(tmp_path / "blip.wav", np.zeros(100), 16000)
    cases = {"large.png": "300 x 300", "cut.png": "truncated", "nan.wav": "NaN", "blip.wav": "shorter than"}
    for name, reason in cases.items():
        with pytest.raises(MediaError, match=reason):
            decode("image" if name.endswith("png") else "audio", tmp_path / name, max_pixels=10**4)
