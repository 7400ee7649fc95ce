"""Cuts and encodes audio. It is imported only when a row needs that, since its libraries are slow to load."""

import io

import av
import numpy as np
import soundfile
from numpy.typing import ArrayLike

from swift_omni_grpo.media.audio import AudioTrack, default_track
from swift_omni_grpo.media.timeline import Unreadable


def span_of(path: str, start: float, end: float) -> tuple[np.ndarray, int]:
    """Return the mono samples of a span, of shape (samples,), and their rate."""
    try:
        with av.open(path, metadata_errors="ignore") as container:
            if (stream := default_track(container)) is None:
                raise Unreadable("it has no audio")
            zero = float((stream.start_time or 0) * stream.time_base)
            track = AudioTrack(stream, stream.rate, zero + start, zero + end)
            if start > 1:
                container.seek(int((zero + start - 1) * av.time_base))
            for packet in container.demux(stream):
                if packet.pts is not None and packet.pts * stream.time_base > zero + end + 1:
                    break
                if packet.size:
                    track.feed(packet)
            return track.samples(), stream.rate
    except (av.FFmpegError, Unreadable) as error:
        raise ValueError(f"{path} cannot be cut ({getattr(error, 'strerror', error)})") from error


def encoded(array: ArrayLike, rate: int) -> tuple[bytes, str]:
    """Return a mono file and its ending, in the smallest format that neither clips nor coarsens the samples."""
    samples, content = np.asarray(array), io.BytesIO()
    if samples.dtype.kind in "iu" and np.abs(samples).max(initial=0) > 1:
        raise ValueError("its audio is an array of integers, whose full scale is unknown. Store floats from -1 to 1")
    # `datasets` puts the channels first, and soundfile last.
    samples = (samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples).astype(np.float32)
    if np.abs(samples).max(initial=0) > 1:  # in RF64, since libsndfile puts the time of writing in a float WAV
        soundfile.write(content, samples, rate, "FLOAT", format="RF64")
        return content.getvalue(), "wav"
    soundfile.write(content, samples, rate, "PCM_24" if np.any(samples * 2**15 % 1) else "PCM_16", format="FLAC")
    return content.getvalue(), "flac"
