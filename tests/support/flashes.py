"""Writes clips with a white flash and a beep at the same moment, in the forms that real files take."""

from fractions import Fraction

import av
import numpy as np

FLASH = (3.0, 3.5)
SECONDS = 6
TICKS = 90000


def write(
    path,
    *,
    times=None,
    fps=20,
    codec="libx264",
    codec_options=None,
    pixels="yuv420p",
    sound=(0, SECONDS),
    gap=None,
    sound_codec="aac",
    layout="mono",
    loud=None,
    rate=16000,
    offset=0.0,
    rotation=0,
    options=None,
):
    """`times` of the frames and the span of `sound` are on one clock, which `offset` shifts.

    The picture is 96 x 64 with a red top left corner. `loud` lists the channels that beep.
    """
    with av.open(str(path), "w", options=options or {}) as container:
        picture = container.add_stream(codec, rate=fps, options=codec_options or {})
        picture.width, picture.height, picture.pix_fmt = 96, 64, pixels
        if times is not None:
            picture.codec_context.time_base = picture.time_base = Fraction(1, TICKS)
        if rotation:
            picture.set_display_rotation(rotation)
        packets = []
        if sound:
            track = container.add_stream(sound_codec, rate=rate, layout=layout)
            for start, end in [(sound[0], gap[0]), (gap[1], sound[1])] if gap else [sound]:
                packets += track.encode(_beep(start, end, layout, loud, rate, offset))
            packets += track.encode(None)
        ticks = fps if times is None else TICKS
        for time in np.arange(SECONDS * fps) / fps if times is None else times:
            image = np.full(
                (64, 96, 3), 255 if FLASH[0] <= time + 1e-6 < FLASH[1] else 20 + int(10 * time) % 99, np.uint8
            )
            image[:16, :16] = (255, 0, 0)
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = round((time + offset) * ticks), Fraction(1, ticks)
            packets += picture.encode(frame)
        packets += picture.encode(None)
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return str(path)


def _beep(start, end, layout, loud, rate, offset):
    time = np.arange(round(start * rate), round(end * rate)) / rate
    beep = 0.5 * np.sin(2 * np.pi * 440 * time) * ((FLASH[0] <= time) & (time < FLASH[1]))
    count = av.AudioLayout(layout).nb_channels
    channels = np.stack([beep * (loud is None or channel in loud) for channel in range(count)], axis=1)
    frame = av.AudioFrame.from_ndarray(channels.reshape(1, -1).astype(np.float32), format="flt", layout=layout)
    frame.sample_rate, frame.pts, frame.time_base = rate, round((start + offset) * rate), Fraction(1, rate)
    return frame


def cut_without_encoding(source, path, seconds):
    """As `ffmpeg -ss ... -c copy` does: what comes before stays in the file, hidden by an edit list."""
    with av.open(source) as original, av.open(str(path), "w") as copy:
        streams = {stream: copy.add_stream_from_template(stream) for stream in original.streams}
        for packet in original.demux():
            if packet.size:
                shift = round(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, streams[packet.stream]
                copy.mux(packet)
    return str(path)


def job(kind, *sources, **changes):
    from swift_omni_grpo.media.job import Job, Source

    options = {
        "request": {},
        "constants": {"FPS": 10.0, "FPS_MAX_FRAMES": 768, "VIDEO_MIN_TOKEN_NUM": 4, "VIDEO_MAX_TOKEN_NUM": 16},
        "patch_size": 16,
        "rate": 16000,
        "backend": "pyav",
        "max_bytes": 10**9,
        "max_pixels": 10**8,
        "max_seconds": 3600,
    }
    return Job(kind, tuple(s if isinstance(s, Source) else Source(str(s)) for s in sources), options | changes)
