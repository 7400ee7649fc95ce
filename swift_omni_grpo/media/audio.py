"""Decodes an audio track to mono, aligned with the video's timestamps."""

from typing import TYPE_CHECKING, Any

import av
import numpy as np

from swift_omni_grpo.media.timeline import Unreadable

if TYPE_CHECKING:
    from av.audio.stream import AudioStream
    from av.container import InputContainer

_JITTER = 0.05  # seconds; a smaller step in the timestamps is rounding, not a gap
_MARGIN = 1.0  # decoded around a window, so that the decoder and the resampler have settled


def default_track(container: "InputContainer") -> Any:
    """Return the audio stream that a player would choose, or None."""
    tracks = container.streams.audio
    return max(tracks, key=lambda track: bool(track.disposition & av.stream.Disposition.default), default=None)


class AudioTrack:
    """Collects the samples of one audio stream from its packets, which must be fed in order.

    `start` and `end` are in the file's time, in seconds. Without `start`, the audio begins at its first sample.
    """

    def __init__(self, stream: "AudioStream", rate: int, start: float | None = None, end: float | None = None) -> None:
        if stream.codec_context is None:
            raise Unreadable("FFmpeg has no decoder for its audio")
        self._codec, self._rate, self._start, self._end = stream.codec_context, rate, start, end
        self._pieces: list[tuple[float, list[np.ndarray]]] = []  # unbroken stretches, with their start times
        self._converter: Any = None
        self._format: object = None
        self._next = self._shift = 0.0
        self._packets = self.damaged_packets = 0

    @property
    def first(self) -> float:
        """Return the file's time of the first decoded sample."""
        return self._pieces[0][0] if self._pieces else 0.0

    @property
    def seconds(self) -> float:
        return self._next - self.first

    def feed(self, packet: av.Packet) -> None:
        if packet.pts is not None and self._start is not None:
            time = float(packet.pts * packet.time_base)
            if time < self._start - _MARGIN or (self._end is not None and time > self._end + _MARGIN):
                return
        self._packets += 1
        try:
            frames = self._codec.decode(packet)
        except av.InvalidDataError:  # a player goes on with the next
            frames, self.damaged_packets = [], self.damaged_packets + 1
        for frame in frames:
            self._add(frame)

    def samples(self, at_least: float = 0.0) -> np.ndarray:
        """Flush the decoder, and return the audio as float32 of shape (samples,), with silence in any gaps.

        Without an `end`, it is padded to `at_least` seconds.
        """
        if self.damaged_packets > self._packets / 2:
            raise Unreadable(f"it is damaged: {self.damaged_packets} of {self._packets} audio packets do not decode")
        for frame in self._codec.decode(None):
            self._add(frame)
        self._convert(None)
        start = self.first if self._start is None else self._start
        placed = [(round((time - start) * self._rate), np.concatenate(parts)) for time, parts in self._pieces if parts]
        length = max([round(at_least * self._rate), *(at + len(piece) for at, piece in placed)])
        track = np.zeros(length if self._end is None else round((self._end - start) * self._rate), dtype=np.float32)
        for at, piece in placed:
            kept = piece[max(-at, 0) : max(len(track) - at, 0)]
            track[max(at, 0) : max(at, 0) + len(kept)] = kept
        return track

    def _add(self, frame: av.AudioFrame) -> None:
        time = self._next if frame.time is None else frame.time + self._shift
        # In a chain of streams, or files that were joined, each part's clock starts again.
        if self._pieces and time < self._next - (_JITTER if self._start is None else _MARGIN):
            self._shift, time = self._shift + self._next - time, self._next
        form = (frame.format.name, frame.layout.name, frame.sample_rate)
        if form != self._format or abs(time - self._next) > _JITTER:
            self._convert(None)
            self._converter = av.AudioResampler(format="flt", layout="mono", rate=self._rate)
            self._floats = av.AudioResampler(format="flt")
            self._format, self._next = form, time
            self._pieces.append((time, []))
        self._next += frame.samples / frame.sample_rate
        self._convert(self._mixed(frame) if frame.layout.nb_channels > 1 else frame)

    def _mixed(self, frame: av.AudioFrame) -> Any:
        """Return the mean of the channels, as librosa does. FFmpeg's own downmix makes stereo 3 dB louder."""
        (floats,) = self._floats.resample(frame)
        channels = floats.to_ndarray().reshape(-1, frame.layout.nb_channels)
        mean = av.AudioFrame.from_ndarray(channels.mean(1)[None], format="flt", layout="mono")
        mean.sample_rate = frame.sample_rate
        return mean

    def _convert(self, frame: av.AudioFrame | None) -> None:
        for converted in self._converter.resample(frame) if self._converter else ():
            self._pieces[-1][1].append(converted.to_ndarray()[0])
