"""The model gets what a viewer or a player shows."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from PIL import Image, ImageCms

from swift_omni_grpo.errors import MediaError
from swift_omni_grpo.tools.demo.task import tone
from tests.media.test_timeline import OPEN_GOPS, X265, decode, moments
from tests.support import flashes, media

RATE = 16000
INK = np.zeros((64, 96), bool)
INK[:32, :32] = True  # in the top left corner


def assert_ink_on_white(pixels):
    assert pixels.shape == (64, 96, 3) and pixels[:28, :28].max() < 30 and pixels[36:, 36:].min() > 225


def as_frames(*paths):
    return decode("frames", *paths, request={"resized_height": 64, "resized_width": 96}).frames


def ink(mode):
    return Image.fromarray(np.where(INK, 0, 255).astype(np.uint8)).convert(mode)


def transparent(mode):
    image = Image.new(mode, (96, 64))
    image.putalpha(Image.fromarray(INK.astype(np.uint8) * 255))
    return image


def palette():
    image = Image.fromarray(INK.astype(np.uint8), "P")
    image.putpalette([0] * 6)
    image.info["transparency"] = 0
    return image


IMAGES = {
    "transparent.png": transparent("RGBA"),
    "transparent-grey.png": transparent("LA"),
    "transparent.webp": transparent("RGBA"),
    "palette.png": palette(),
    "palette.gif": palette(),
    "deep.png": Image.fromarray(np.where(INK, 2000, 62000).astype(np.uint16)),
    "deep.tiff": Image.fromarray(np.where(INK, 2000, 62000).astype(np.uint16)),
    "float.tiff": Image.fromarray(np.where(INK, 0.03, 0.95).astype(np.float32)),
    "print.jpg": ink("CMYK"),
    "phone.heic": ink("RGB"),
}


@pytest.mark.parametrize("name", IMAGES)
def test_black_ink_on_a_white_ground(name, tmp_path):
    IMAGES[name].save(tmp_path / name)
    assert_ink_on_white(decode("image", tmp_path / name).frames)
    assert_ink_on_white(as_frames(*[tmp_path / name] * 2)[0].transpose(1, 2, 0))


@pytest.mark.parametrize("suffix", ["jpg", "heic", "webp"])
@pytest.mark.parametrize(("orientation", "stored"), [(6, "ROTATE_90"), (8, "ROTATE_270"), (2, "FLIP_LEFT_RIGHT")])
def test_a_phones_photo_is_upright(suffix, orientation, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    ink("RGB").transpose(Image.Transpose[stored]).save(path := tmp_path / f"photo.{suffix}", exif=exif.tobytes())
    assert_ink_on_white(decode("image", path).frames)


def test_a_colour_profile_is_applied_and_a_broken_one_is_counted(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, colour, damaged in ((srgb, 0, False), (swapped, 2, False), (srgb[:90], 0, True)):
        Image.new("RGB", (32, 32), "red").save(tmp_path / "red.png", icc_profile=profile)
        clip = decode("image", tmp_path / "red.png")
        assert (clip.frames[0, 0].argmax(), clip.damaged) == (colour, damaged)


def test_a_sliver_is_refused_by_its_shape(tmp_path):
    with pytest.raises(MediaError, match="3000 x 10"):
        decode("image", media.picture(tmp_path / "sliver.png", 10, 3000))


def test_frames_of_mixed_sizes_are_fitted_into_the_first(tmp_path):
    ink("RGB").save(tmp_path / "wide.png")
    Image.new("RGB", (200, 400), "white").save(tmp_path / "tall.png")
    first, second = as_frames(tmp_path / "wide.png", tmp_path / "tall.png")
    assert_ink_on_white(first.transpose(1, 2, 0))
    assert second[:, :, 36:60].min() == 255 and second[:, :, :28].max() == 0


def write_still(path, planes, pixels, codec="libx264", options=None, prepare=lambda stream: None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=4, options=options or {})
        stream.height, stream.width, stream.pix_fmt = *planes.shape[:2], pixels
        prepare(stream)
        form = "rgb48le" if planes.dtype == np.uint16 else "rgb24"
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format=form)))
        container.mux(stream.encode(None))
    return decode("video", path).frames[0].transpose(1, 2, 0)


@pytest.mark.parametrize(("transfer", "white"), [(16, 0.58), (18, 0.75)], ids=["PQ", "HLG"])
def test_hdrs_reference_white_is_white(transfer, white, tmp_path):
    """The signal levels are those of ITU-R BT.2408. Read as ordinary video they are a mid grey."""

    def tag(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9

    planes = np.repeat(np.where(INK, 0, white * 65535).astype(np.uint16)[..., None], 3, 2)
    assert_ink_on_white(write_still(tmp_path / "hdr.mp4", planes, "yuv420p10le", "libx265", X265, tag))


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    def tag(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    squeezed = np.asarray(ink("RGB"))[:, ::2].copy()
    assert_ink_on_white(write_still(tmp_path / "anamorphic.mp4", squeezed, "yuv420p", prepare=tag))


def test_a_mirrored_clip_is_mirrored_back(tmp_path):
    def tag(stream):
        stream.set_display_rotation(0, hflip=True)

    assert_ink_on_white(
        write_still(tmp_path / "selfie.mp4", np.asarray(ink("RGB"))[:, ::-1].copy(), "yuv420p", prepare=tag)
    )


@pytest.mark.parametrize("suffix", ["webp", "gif", "png"])
def test_an_animation_is_a_video_with_its_timing(suffix, tmp_path):
    frames = [transparent("RGBA"), Image.new("RGBA", (96, 64), "blue")]
    frames[0].putpixel((95, 0), (0, 0, 0, 255))  # or libwebp crops the frame, and drops its transparency
    frames[0].save(
        path := tmp_path / f"moving.{suffix}",
        save_all=True,
        append_images=frames[1:],
        duration=[1500, 500],
        lossless=True,
    )
    clip = decode("video", path)
    assert_ink_on_white(clip.frames[0].transpose(1, 2, 0))
    assert len(clip.frames) / clip.fps == pytest.approx(2, abs=0.1)
    assert (clip.frames[:, 0, -1, -1] < 30).mean() == pytest.approx(0.25, abs=0.06)


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


def encode(path, codec, *tracks, default=0, rate=48000):
    """Each track is a pitch and a length."""
    with av.open(str(path), "w") as container:
        streams = [container.add_stream(codec, rate=rate, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = av.stream.Disposition.default if index == default else av.stream.Disposition(0)
        for stream, (hertz, seconds) in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(tone(hertz, seconds, rate)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = rate, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return Path(path).read_bytes()


@pytest.mark.parametrize("suffix", ["mka", "m4a"])
def test_the_default_track_is_read(suffix, tmp_path):
    encode(path := tmp_path / f"dubbed.{suffix}", "aac", (440, 1), (880, 1), default=1)
    assert pitch(decode("audio", path).audio) == pytest.approx(880, abs=5)


@pytest.mark.parametrize(
    ("suffix", "codec"), [("opus", "libopus"), ("mp3", "libmp3lame"), ("aac", "aac"), ("ts", "mp2")]
)
def test_joined_files_play_one_after_the_other(suffix, codec, tmp_path):
    parts = [encode(tmp_path / f"part.{suffix}", codec, track) for track in ((440, 2), (880, 1))]
    (path := tmp_path / f"joined.{suffix}").write_bytes(b"".join(parts))
    samples = decode("audio", path).audio
    assert len(samples) / RATE == pytest.approx(3, abs=0.15)
    assert [pitch(samples[at * RATE :][: RATE * 3 // 4]) for at in (0, 1)] == pytest.approx([440, 440], abs=5)
    assert pitch(samples[-RATE * 3 // 4 :]) == pytest.approx(880, abs=5)


@pytest.mark.parametrize("form", ["WAV", "WAVEX"])
@pytest.mark.parametrize("channels", [3, 4, 6, 8, 9, 16, 32])
def test_many_channels_are_as_loud_as_one(channels, form, tmp_path):
    one = tone(440, 1, RATE)
    soundfile.write(path := tmp_path / "array.wav", np.stack([one] * channels, 1), RATE, format=form)
    assert np.abs(decode("audio", path).audio).max() == pytest.approx(np.abs(one).max(), rel=0.02)


def damage(path, kind, chosen):
    """Overwrites the chosen packets of a stream, but for their first bytes."""
    content = bytearray(Path(path).read_bytes())
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(**{kind: 0}) if packet.size]
    for packet in packets[chosen]:
        content[packet.pos + 4 : packet.pos + packet.size] = b"\xff" * (packet.size - 4)
    Path(path).write_bytes(content)


def test_a_damaged_packet_is_played_through_and_counted(tmp_path):
    encode(path := tmp_path / "song.mp3", "libmp3lame", (440, 2))
    whole = decode("audio", path)
    damage(path, "audio", slice(30, 31))
    clip = decode("audio", path)
    assert (whole.damaged, clip.damaged) == (False, True)
    assert len(clip.audio) == pytest.approx(len(whole.audio), abs=0.03 * RATE) and pitch(clip.audio) == pytest.approx(
        440, abs=5
    )
    damage(path, "audio", slice(5, None))
    with pytest.raises(MediaError, match="it is damaged"):
        decode("audio", path)


def test_damaged_frames_are_played_through_and_counted(tmp_path):
    damage(path := flashes.write(tmp_path / "clip.mp4", codec_options={"g": "20"}), "video", slice(22, 30))
    clip = decode("video", path)
    assert clip.damaged and len(clip.frames) == 60 and moments(clip) == pytest.approx((3, 3), abs=0.11)


@pytest.mark.parametrize("options", [{"g": "20"}, OPEN_GOPS], ids=["closed", "open"])
def test_a_stream_cut_between_key_frames_starts_where_a_player_starts(options, tmp_path):
    content = Path(flashes.write(tmp_path / "whole.ts", codec_options=options)).read_bytes()
    with av.open(tmp_path / "whole.ts") as container:
        packets = [packet for packet in container.demux(video=0) if packet.size and not packet.is_keyframe]
    (path := tmp_path / "cut.ts").write_bytes(
        content[next(packet.pos for packet in packets if packet.pts * packet.time_base > 1.35) :]
    )
    clip = decode("video", path)
    flash, beep = moments(clip)
    assert clip.damaged and 0.5 < flash < 2.5 and beep == pytest.approx(flash, abs=0.11)
